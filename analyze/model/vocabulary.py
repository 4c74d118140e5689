"""The closed sets of labels. Those that reports show are in the order that tables and plots use."""

from typing import Final, Literal

CLASSES = (
    "gemm",
    "attention",
    "convolution",
    "communication",
    "normalisation",
    "elementwise",
    "reduction",
    "indexing",
    "optimizer",
    "memory",
    "other",
)
MATRIX_CLASSES = ("gemm", "attention", "convolution")
ALIGNED_ELEMENTS = 8  # the tensor cores' fast kernels need widths in 16 bits to be a multiple of it
PARTS = (
    "attention",
    "dense",
    "experts",
    "routing",
    "convolution",
    "rotary_cache",
    "quantisation",
    "normalisation",
    "activation",
    "communication",
    "sampling",
    "optimizer",
    "elementwise",
    "copies",
    "other",
)
ITERATION_KINDS = ("prefill", "mixed", "decode", "denoise")
HOST_GAP = "host gap"  # shown among the parts of an iteration
PHASES = ("forward", "backward", "recompute", "optimizer", "data", "other")
MODEL_PHASES = ("forward", "backward", "recompute")  # those in which the model itself runs
MEMORY_KINDS = ("parameters", "optimizer_state", "gradients", "activations", "temporaries", "other")
CENSUS_MOMENTS = ("before", "after", "failure")  # the recording, and a request for memory that ended the job
IDLE_CAUSES = {
    "dataloader": "the host was loading data",
    "compile": "the host was compiling or loading kernels",
    "allocator": "the host was in cudaMalloc, cudaFree or the like",
    "garbage_collection": "Python was collecting garbage",
    "profiler": "the profiler was flushing its buffers",
    "sync": "a host sync had drained the queue",
    "optimizer": "the optimizer was launching too slowly",
    "communication": "the host was waiting in a collective that runs on the CPU",
    "scheduler": "a serving engine was forming a batch or handing out results",
    "no_requests": "the server seems to have had no request to work on",
    "host": "the host was too slow to launch",
    "stream_wait": "launched work was waiting on another stream or device",
    "launch_latency": "launched work was on its way to the GPU",
    "unrecorded": "launched work or the host was waiting for GPU work that is not in the file",
    "unknown": "the trace does not show why: a launch record is missing",
}

# The idle causes that are the host's doing. Where it is in several at once, the first is its activity.
HOST_CAUSES = (
    "no_requests",
    "garbage_collection",
    "dataloader",
    "compile",
    "allocator",
    "profiler",
    "sync",
    "optimizer",
    "communication",
    "scheduler",
)
# What the host can be doing that holds the GPU up.
STALL_CAUSES = tuple(sorted((*HOST_CAUSES, "queue_full", "stream_wait")))
# Of those, the ones that go at their own pace: neither a profiler nor fewer launches change them.
OWN_PACE = ("dataloader", "compile", "allocator", "garbage_collection", "communication", "no_requests")

# What names say. The patterns for each label, and what it means, are in the data files of analyze/names.
GPU_KINDS = ("kernel", "copy", "memset")
KERNEL_LAUNCHES = ("multi_device_launch", "kernel_launch", "graph_launch")
LAUNCHING_CALLS = (*KERNEL_LAUNCHES, "blocking_copy", "other_launch")
CALL_KINDS = (
    *LAUNCHING_CALLS,
    "begin_capture",
    "end_capture",
    "load",
    "set_up",
    "allocate",
    "free",
    "device_sync",
    "event_sync",
    "sync",
    "stream_wait",
    "event_record",
)
LEAST_QUEUE_DEPTH = 256  # launches; kernels with many arguments fill the queue sooner, but not before this
BLOCKING_CALLS = ("blocking_copy", "device_sync", "event_sync", "sync")
RANGE_KINDS = (
    "step",
    "unfinished_step",
    "module",
    "compiled_run",
    "graph_run",
    "lightning_module",
    "fsdp_pre_forward",
    "fsdp_post_forward",
    "optimizer_step",
    "optimizer",
    "collective",
)
RECORDER_RANGES = ("compiled_run", "graph_run")  # they point into capture's metadata, and are no part of the job
COMPILER_KINDS = ("guards", "frame", "graph", "compilation", "graph_recording")
OVERHEAD_KINDS = ("load", "profiler", "queue_full", "garbage_collection")
SYNC_KINDS = ("stream_wait", "event_sync", "stream_sync", "device_sync")
COPY_DIRECTIONS = ("host_to_device", "device_to_host", "peer", "within_device")
HOST_COPIES = ("host_to_device", "device_to_host")
COLLECTIVE_KINDS = ("all_reduce", "sharded", "direct")
POINT_TO_POINT = ("send", "receive", "send_and_receive")
NEED_ALL_RANKS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")  # none ends before all begin
OPERATIONS = (*NEED_ALL_RANKS, *POINT_TO_POINT, "rooted")
GROUP_ROLES = ("dp", "tp", "pp", "ep")  # data, tensor, pipeline and expert parallelism
PURPOSES = (
    "attention",
    "sequence_convolution",
    "convolution",
    "gemm_with_activation",
    "batched_gemm",
    "gemm",
    "gemm_by_name",
    "embedding",
    "embedding_with_norm",
    "gather",
    "norm",
    "scan",
    "routing",
    "choice",
    "sort",
    "loss",
    "softmax",
    "activation",
    "pool",
    "residual_add",
    "log_softmax",
)

# Where a trace's steps come from, as `step_source` spells it.
FROM_MARKERS: Final = "ProfilerStep markers"
FROM_STEP_PATTERN: Final = "--step-pattern"
FROM_UPDATES: Final = "inferred"
FROM_ITERATIONS: Final = "--iterations"

# Where a trace's iterations come from, as `iteration_source` spells it.
FROM_ANNOTATIONS: Final = "the engine's annotations"
FROM_OPS_AND_KERNELS: Final = "inferred"

# Where a trace's modules and layers come from, as `layer_source` spells it.
FROM_MODULE_RANGES: Final = "module ranges"
FROM_STACK_FRAMES: Final = "stack frames"
FROM_LIGHTNING: Final = "Lightning's ranges"
FROM_FSDP: Final = "FSDP's ranges"
FROM_LAYER_PATTERN: Final = "--layer-pattern"
FROM_ORDER: Final = "inferred"
PARTLY_INFERRED: Final = ", partly inferred"  # after one of the others

# Where the counts of a step come from, as `tokens_source` and `samples_source` spell it.
STATED: Final = "stated"
FROM_SHAPES: Final = "inferred"

# How far an MFU can be trusted: FLOPs are all known, known in part, or estimated from the parameter count.
MfuKind = Literal["exact", "lower_bound", "estimate"]
MFU_SIGNS: dict[MfuKind, str] = {"exact": "", "lower_bound": "≥ ", "estimate": "≈ "}
# The `estimate` of a finding or a prediction.
ESTIMATE: Final = "estimate"
UPPER_BOUND: Final = "upper bound"
ROUGH: Final = "rough"

# Activities of `budget`, of a diff and of a straggler, beside the classes.
IDLE_PREFIX = "idle: "  # before a cause
FOR_THE_HOST = "waiting for the host"  # across ranks: a GPU is idle for that, or in a collective that holds nothing up
OTHER_STEPS, OUTSIDE_OPS = "work of other steps", "outside ops"
PROFILER_AND_NOISE = "profiler and noise"  # what is left of the difference between a traced step and an unprofiled one
KERNELS_OF = {label: f"{label.replace('gemm', 'GEMM')} kernels" for label in MATRIX_CLASSES}
INEFFICIENCY_OF = {label: f"{label.replace('gemm', 'GEMM')} inefficiency" for label in MATRIX_CLASSES}
MATRIX_INEFFICIENCY: Final = "matrix inefficiency"
UNKNOWN_MATRIX_WORK: Final = "matrix work of unknown FLOPs"
