"""A simulated serving engine on an A100, with a model small enough to check by hand. Times are microseconds.

The model has two layers and a head, each with one weight of 4096 × 4096 in bf16, and the layers have a second one.
"""

from contextlib import contextmanager

from tests.builders import TraceBuilder

WIDTH, LAYERS = 4096, 2
WEIGHT_BYTES = (2 * LAYERS + 1) * WIDTH * WIDTH * 2  # 167,772,160
KV_BYTES_PER_TOKEN = LAYERS * 2 * 1024 * 2  # keys and values of 1024 features in each layer
BANDWIDTH, PEAK = 1555e3, 312e6  # an A100's, in bytes and FLOPs per microsecond
GEMM, ATTENTION = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_tn", "BatchDecodeWithPagedKVCacheKernel"
GEMM_US, ATTENTION_US, SMALL_US = 40, 20, 5
# Five GEMMs and two attentions; in each layer two norms, a cache write and an activation; a lookup and the sampling.
GPU_US = 5 * GEMM_US + LAYERS * ATTENTION_US + (4 * LAYERS + 2) * SMALL_US  # 290


def vllm(prompts=0, prompt_tokens=0, decoding=0, context=None):
    if context is None:
        return f"execute_context_{prompts}({prompt_tokens})_generation_{decoding}({decoding})"
    return (
        f"execute_{prompt_tokens + decoding}_context_{prompts}(sq{prompt_tokens}sk{prompt_tokens}sqsq0sqsk0)"
        f"_generation_{decoding}(sq{decoding}sk{context}sqsq{decoding}sqsk{context})"
    )


class Server(TraceBuilder):
    """A kernel starts as soon as it is launched and the GPU is free, so that times add up exactly."""

    def __init__(self, **header):
        super().__init__(**header)
        self.gpu_free = 0

    def launch(self, op, kernel, gpu, dims=None, host=1, **args):
        self.op(op, self.now, host, dims=dims)
        self._on_gpu(kernel, gpu, self.call("cudaLaunchKernel", self.now, host / 2), **args)
        self.now += host

    def _on_gpu(self, kernel, gpu, correlation, **args):
        start = max(self.now, self.gpu_free)
        self.kernel(kernel, start, gpu, correlation=correlation, **args)
        self.gpu_free = start + gpu

    def work(self, rows, requests, gemm_us=GEMM_US, gemm=GEMM, extra=()):
        """The op, kernel, GPU time and shapes of each launch of the model."""
        cache = [[rows, 8, 128], [rows, 8, 128], [1000, 16, 8, 128]]
        product = ("aten::mm", gemm, gemm_us, [[rows, WIDTH], [WIDTH, WIDTH]])
        norm = ("_C::rms_norm", "rms_norm_kernel", SMALL_US, None)
        layer = [
            norm,
            product,
            ("_C_cache_ops::reshape_and_cache_flash", "reshape_and_cache_flash_kernel", SMALL_US, cache),
            ("attend", ATTENTION, ATTENTION_US, None),
            *extra,
            norm,
            ("_C::silu_and_mul", "act_and_mul_kernel", SMALL_US, None),
            product,
        ]
        head = ("aten::mm", gemm, gemm_us, [[requests, WIDTH], [WIDTH, WIDTH]])
        return [("aten::embedding", "indexSelectLargeIndex", SMALL_US, None), *LAYERS * layer, head]

    def iteration(self, name, rows=1, requests=1, graph=False, host=1, waits=True, grid=None, **model):
        """One iteration inside the range `name`, then its sampling, and then a wait for the tokens."""
        with self.marked(name):
            if graph:
                correlation = self.call("cudaGraphLaunch", self.now, 0.5)
                for _, kernel, gpu, _ in self.work(rows, requests, **model):
                    self._on_gpu(kernel, gpu, correlation, **({"grid": [grid, 1, 1]} if grid else {}))
                self.now += 1
            else:
                for op, kernel, gpu, dims in self.work(rows, requests, **model):
                    self.launch(op, kernel, gpu, dims, host)
        self.launch("aten::argmax", "reduce_kernel<ArgMaxOps>", SMALL_US, [[requests, WIDTH]])
        if waits:
            self.sync()

    @contextmanager
    def marked(self, name):
        start = self.now
        yield
        if name:
            self.range(name, start, self.now - start)

    def sync(self, name="cudaEventSynchronize"):
        end = max(self.now + 0.5, self.gpu_free)
        self.call(name, self.now, end - self.now)
        self.now = end

    def decode(self, requests, **how):
        self.iteration(vllm(decoding=requests), requests, requests, **{"graph": True} | how)

    def prefill(self, tokens, requests=1, **how):
        self.iteration(vllm(requests, tokens), tokens, requests, **how)

    def pause(self, us):
        self.now += us


def mixed_load(rounds):
    """Each round is a prefill, a mixed iteration, six decodes of 8 and two of 16, after 100 µs of scheduling each."""
    server = Server()
    for _ in range(rounds):
        server.pause(100)
        server.prefill(2048, gemm_us=400)
        server.pause(100)
        server.iteration(vllm(1, 504, 8), 512, 9, gemm_us=100)
        for requests, gemm_us in 6 * [(8, 40)] + 2 * [(16, 60)]:
            server.pause(100)
            server.decode(requests, gemm_us=gemm_us)
    return server


def rows(result, table, *columns):
    return result.table(table).select(columns).rows()
