"""A simulated training loop on an A100, whose times add up by hand. Times are microseconds.

A plain step is four GEMMs forward and four backward, of 1000 µs each, and an update of 100 µs. It ends with a sync.
"""

from contextlib import contextmanager

from tests.builders import A100, BF16, TraceBuilder

BIG = [[4096, 4096], [4096, 6400]]
STEP_US = 8 * 1000 + 100
FETCH = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


class Loop(TraceBuilder):
    """A kernel starts as soon as it is launched and the GPU is free."""

    def __init__(self, device=A100, first_step=10, **settings):
        super().__init__(device)
        if settings:
            self.header["kinetoscope"] = {"format": 1, "settings": settings}
        self.gpu_free, self._number, self._sequence = 0, first_step, 0

    def launch(self, op, kernel="some_kernel", gpu=5, host=2, cat="kernel", call=None, size=None, **op_args):
        """The op's own time comes before its launch."""
        if op:
            self.op(op, self.now, host, **op_args)
        self.now += host - 1
        correlation = self.call(call or ("cudaLaunchKernel" if cat == "kernel" else "cudaMemcpyAsync"), self.now, 0.5)
        start = max(self.now + 0.5, self.gpu_free)
        self.kernel(kernel, start, gpu, cat=cat, correlation=correlation, **({"bytes": size} if size else {}))
        self.gpu_free = start + gpu
        self.now += 1

    def gemms(self, count=4, gpu=1000, dtype=BF16, kernel="gemm_bf16", dims=BIG):
        for _ in range(count):
            self.launch("aten::mm", kernel, gpu, dims=dims, dtype=dtype)

    def sync(self, name="cudaStreamSynchronize"):
        end = max(self.now + 0.5, self.gpu_free)
        self.call(name, self.now, end - self.now)
        self.now = end

    def copy(self, direction, size, gpu, op="aten::to"):
        """From or to pageable memory, which blocks."""
        with self.in_op(op):
            self.launch(None, f"Memcpy {direction} (Pageable)", gpu, cat="gpu_memcpy", size=size)
            self.sync()

    def item(self, op="aten::item"):
        with self.in_op(op):
            self.launch(None, "Memcpy DtoH (Device -> Pinned)", 1, cat="gpu_memcpy", size=4)
            self.sync()

    def pause(self, us):
        self.now += us

    def dispatch(self, us):
        """The host is busy with small ops that launch nothing."""
        for _ in range(us // 100):
            self.during("aten::view", 100, "cpu_op")

    def during(self, name, us, cat="user_annotation"):
        self.event(cat, name, self.now, us)
        self.now += us

    @contextmanager
    def in_op(self, name, **op_args):
        start = self.now
        self.now += 0.25
        try:
            yield
        finally:
            self.now += 0.25
            self.op(name, start, self.now - start, **op_args)

    @contextmanager
    def line(self, number, function="main"):
        start = self.now
        yield
        self.event("user_line", f"train.py:{number} in {function}", start, self.now - start)

    @contextmanager
    def in_node(self, name, sequence=None):
        with self.in_op(f"autograd::engine::evaluate_function: {name}"):
            with self.in_op(name, seq=sequence, forward_thread=1):
                yield
            self.after_node()

    def after_node(self):
        """For what the engine does with a node's gradients."""

    def train(self, kernel="gemm_bf16", dtype=BF16, dims=BIG, gpu=1000, host=2):
        sequences = range(self._sequence, self._sequence + 4)
        self._sequence += 4
        for sequence in sequences:
            self.launch("aten::mm", kernel, gpu, host, dims=dims, dtype=dtype, seq=sequence)
        for sequence in reversed(sequences):
            with self.in_node("MmBackward0", sequence):
                self.launch("aten::mm", kernel, gpu, host, dims=dims, dtype=dtype)

    def update(self):
        with self.inside("Optimizer.step#AdamW.step"):
            self.launch("aten::_fused_adamw_", "multi_tensor_apply_kernel<FusedAdamMathFunctor>", 100)

    @contextmanager
    def one_step(self):
        start = self.now
        yield
        self.sync("cudaDeviceSynchronize")
        self.step(self._number, start, self.now - start)
        self._number += 1

    def steps(self, count=3, before=None, after=None, only_in=None, **model):
        """`before` and `after` add to each step, or only to those at the places `only_in`."""
        for place in range(count):
            is_planted = only_in is None or place in only_in
            with self.one_step():
                if before and is_planted:
                    before(self)
                self.train(**model)
                self.update()
                if after and is_planted:
                    after(self)
        return self

    def findings(self, folder):
        """By code, in the report's order."""
        return {row["code"]: row for row in self.load(folder).table("findings").rows(named=True)}
