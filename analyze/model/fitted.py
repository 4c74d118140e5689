"""The constants that estimates rest on, each with where it came from. Plain thresholds stay beside their code.

*Pairs* are the small models of benchmarks/advice_record.py, each timed with one fault and again without it, on H100 and
H200 GPUs with torch 2.11. A *rule of thumb* was not measured.
"""

# What starting and draining a GPU add to any kernel. In 121 real traces, most of an H100 or H200, the median trace's
# shortest tenth of kernels end within this. On an MI300X or a B200 that takes 3 to 4 µs.
KERNEL_FIXED_NS = 2000
# The host pauses if it launches nothing for this long. A quarter of the same traces have gaps of 2 to 5 ms, as compiled
# models do once in an ordinary step.
PAUSE_NS = 5_000_000
RUN_TO_RUN = 0.02  # of the step; two runs of one job differ by about this much. A rule of thumb

# Shares of a GPU's peak that a well-formed kernel attains in a real step.
ATTAINABLE_COMPUTE = {"gemm": 0.7, "attention": 0.45, "convolution": 0.4}  # set by steps timed again under autocast
ATTAINABLE_BANDWIDTH = 0.8  # as for a plain copy: a rule of thumb
RIDGE_SHARE = 0.5  # kernels get closer to the memory's peak than to the tensor cores', which lowers the ridge: likewise

# For generation, where the trace does not show them. Rules of thumb.
USUAL_RIDGE_ROWS = 128  # for a GPU that we do not know; current ones have 75 to 150
TOKENS_PER_EXPERT_ROW = 16  # a token goes to between a quarter and a fiftieth of the experts

# Shares of a time that a fix leaves. Set from the pairs.
PINNED_COPY = 0.1  # a pinned copy is several times faster, and most of the rest overlaps
WITH_TENSOR_CORES, PADDED_GEMM = 0.3, 0.4  # these and the next two serve only where FLOPs and a peak do not say
FUSED_MATMULS = 0.55  # attention's no longer write and read the score matrix, and all the work between them goes
FUSED_FP32_MATMULS = 0.95  # arithmetic limits these, and not memory
CAUSAL_ATTENTION = 0.35  # it visits half of the blocks, and reads no mask
FUSED_UPDATE_GPU = 0.4  # one pass over the state, where an unfused update makes three or more
FUSED_FOREACH_HOST, FUSED_LOOP_HOST = 0.5, 0.2  # gathering the tensors remains
GROUPED_GPU = 0.15  # at least, however small the experts' kernels were
GRAPH_HOST = 0.02  # one call launches it all
GRAPH_GAP = 0.4  # the nodes of a graph follow each other more closely
# Multiples, from the same.
FUSED_CHAIN_PASSES = 1.5  # of its longest kernel: fused, a chain still reads and writes its largest tensors
FUSED_LAUNCHES = 2  # a generated kernel, or a grouped layer, takes as long to launch as this many kernels, or experts

# The actions of `analysis/forecast`. Fitted to 24 library models on an H100 or H200 with torch 2.11, each recorded
# before and after the action. Twelve are the fitting models of benchmarks/actions, whose other models give the errors.
#
# A library's kernel takes a fixed time, and a multiple of what its FLOPs and its bytes need at the peaks. The last is
# no more than a bound, for a convolution that had a poor kernel in fp32.
LIBRARY_KERNELS = {
    "gemm": (3400, 1.19),
    "attention": (15_000, 2.4),
    "depthwise": (3400, 3.5),
    "poor_convolution": (3400, 6),
}
UNALIGNED_GEMM = 7  # times slower arithmetic with an odd width in 16 bits; half that if the width is even
# What 16 bits leave of a kernel's time. One that computes an index for each element gains little from fewer bytes.
HALVED_CONTIGUOUS, HALVED_REDUCTION, HALVED_STRIDED, HALVED_CONVOLUTION = 0.55, 0.7, 0.88, 0.52
BATCH_NORM_IN_BF16 = 1.33  # torch's own kernels, in place of cuDNN's
CAST_PASSES = 1.2  # times a plain copy of its bytes
CAST_HOST = 0.7  # of the job's usual time for a launch
FUSED_ATTENTION_HOST = 0.45
# What channels last leaves. The first is for a trace without shapes, and batch norm's are for forward and backward.
DEPTHWISE_CHANNELS_LAST, CONVOLUTION_CHANNELS_LAST, BATCH_NORM_CHANNELS_LAST = 0.23, 0.8, (0.5, 0.25)
GROUP_NORM_COPIES = 1.9  # times the norm's own kernels, for the copies to channels first and back; from one U-Net
# A compiled chain takes these multiples of the bytes of one large op and of its reductions, and has a kernel of its
# own and these for each reduction.
CHAIN_PASSES, REDUCTION_PASSES, REDUCTION_KERNELS = 1.1, 1.4, 2
EAGER_PASSES = 2  # without shapes: any kernel but an elementwise one takes this many times what its bytes need
COMPILED_LAUNCH_HOST = 1.25  # times the usual time for a launch in eager backward
COMPILED_GRAPH_HOST = 0.05  # guards and wrappers remain
LAUNCHES_AT_BREAK = 60  # each break of such a graph costs the host as much as these; from one BART
USUAL_BANDWIDTH = 0.6  # of the peak, for work that is no matrix work and has no shapes. A rule of thumb

# A prediction's range: what an action changes can take this many times less or more. They are set so that about nine in
# ten of those models' measured steps lie inside. On the GPU:
GPU_RANGE, LAYOUT_RANGE, BATCH_RANGE, COMPILER_RANGE = 1.18, 1.3, 1.15, 1.4
SAME_DESIGN_RANGE, OTHER_DESIGN_RANGE = 1.08, 1.35  # for another GPU. The second is a rule of thumb
# On the host:
CAST_HOST_RANGE, COMPILED_HOST_RANGE, GRAPH_HOST_RANGE = 1.1, 1.4, 2
HOST_BETWEEN_RUNS = 1.25  # its speed in another run, where a measured step shows it. Otherwise `HOST_RANGE` holds
STEP_RANGE = 1.06  # of the whole step, for the work that such an action is taken to leave alone
CHANGE_ERROR = 0.1  # of what any other fix saves or adds. A rule of thumb

# Rules of thumb for other fixes.
FUSED_ACROSS_BREAK = 0.5  # of the eager elementwise time at a graph break is left without the break
WITH_KV_CACHE = 0.2  # of an iteration, where shapes do not give its tokens
UNBLOCKED_LAUNCH = 0.5  # of a launch call, beside its wait, is left when it need not synchronize
PREFETCHED_BATCH_NS = 100_000  # to take a finished batch from a loader's queue
LINK_BYTES_PER_NS = 100  # for a bucket of gradients, where the trace's own messages do not show a slower rate

# As an H100 has them, with CUDA 13. They serve only where a trace does not show its own.
LAUNCH_LATENCY_NS, KERNEL_GAP_NS = 2000, 1300
LAUNCH_QUEUE_DEPTH = 1024  # launches of one stream

# The profiler's cost, fitted to steps that it slowed, of twelve library models and our own small ones, on those GPUs.
# benchmarks/estimate.py gives the error, also for models that are left out of the fit.
PROFILED_OP = 2  # times a trivial op of the trace: half of it is inside the op, and half before its start
PROFILED_FRAME = 5  # times a trivial Python call: most of it is outside the call
PROFILED_MEMORY_EVENT = 3  # times the gap between two that follow each other closely, whose caches are warm
# Code that drives the GPU also runs slower as a whole. These shares of the time that is left are the profiler's.
PROFILER_WITH_CALLS_ALONE, PROFILER_WITH_OPS, PROFILER_IN_COMPILED_CODE = 0.27, 0.35, 0.42
# That holds up to the usual time of a traced launch call. Where the median one took longer, the job's own part was
# smaller, by this power of the ratio. The longest is the most that we saw of launches that wait for nothing.
USUAL_LAUNCH_CALL_NS, LONGEST_LAUNCH_CALL_NS = 7000, 13_000
SLOW_LAUNCH_POWER = 0.5
PROFILER_IN_GRAPH_LAUNCH = 0.97  # CUPTI prepares each node; without it, 300 nodes were launched in 5 µs
# The estimate's range: the host time that the profiler slows is this many times shorter or longer. The first is set so
# that nine in ten of those models' measured steps lie inside; the second is a rule of thumb, from two traces.
HOST_RANGE, HOST_RANGE_WITH_STACKS = 1.3, 1.6
OWN_HOST_RANGE = 1.1  # the same for the host's other time: twice its usual error

# The usual sizes, as logarithms, of the three reasons why a measured step differs from the estimate. Rules of thumb.
SLOWED_HOST_ERROR = 0.15  # of our estimate for host time that the profiler slows
OWN_HOST_ERROR = 0.05  # of the host's other time, such as loading, between two runs
DRIFT = 0.025  # of all times between two runs, as when the GPU's clock follows its power

CHECKPOINTED_HOST = 3.5  # times forward's: it runs twice, with Python hooks for each saved tensor. Fitted on 8 models

# What the allocator must reserve beyond a peak, as a share of the bytes that come and go in each step. Without
# expandable_segments it needs room for the largest block besides, since small ones split that block's cached segment.
# Under a cap, the eight jobs of benchmarks/memory_jobs needed from 1% more to 3% and one such block.
MEMORY_HEADROOM = 0.03
UNFINISHED_STEP_ERROR = 0.03  # more of the same, where the need of a step that failed is completed from what it held
NEAR_THE_LIMIT = 0.8  # of it; with the allocator's gaps, a somewhat longer batch might not fit. A rule of thumb
