"""A simulated training job with an allocator, whose memory adds up by hand. Sizes are MiB.

Four layers have a weight of 16 each, and the head one of 32: 96 of parameters, 96 of gradients and 192 of Adam's state.
For each sample, the input takes 1, each layer saves 2 + 2 + 1, and the loss saves 8. Its backward makes 8 + 8 more.
So the peak is 288 + 45 a sample, as backward begins.
"""

from contextlib import contextmanager
from itertools import count
from math import prod

from tests.builders import A100, BF16
from tests.findings.loop import Loop

MIB = 1 << 20
LAYERS, LENGTH, WIDTH, HIDDEN, CLASSES = 4, 256, 2048, 4096, 8192
WEIGHT, HEAD = [HIDDEN, WIDTH], [CLASSES, WIDTH]
WEIGHTS = {**{f"layers.{index}.fc": WEIGHT for index in range(LAYERS)}, "head": HEAD}
FP32 = "float"


class RanOut(Exception):
    pass


class Job(Loop):
    """`limit` is what the allocator can have, of a GPU with 1 GiB more. `zeroing` is when gradients are cleared."""

    def __init__(self, limit=39 * 1024, frozen=(), older=0, zeroing="after", foreach=False, checkpointed=(), leak=0):
        super().__init__(A100 | {"totalGlobalMem": (limit + 1024) * MIB})
        self.limit, self.frozen, self.zeroing, self.foreach = limit * MIB, frozen, zeroing, foreach
        self.checkpointed, self.leak = checkpointed, leak
        self.allocated = self.peak = older * MIB
        self.unused, self.live, self.gradients, self.census = 0, {}, {}, []
        self._addresses, self._sequences = count(1 << 40, 1 << 32), count()
        for module, dims in WEIGHTS.items():
            self._before("parameters", module, "weight", dims)
            for name in () if module in frozen else ("exp_avg", "exp_avg_sq"):
                self._before("optimizer_state", module, name, dims)
            if zeroing != "after" and module not in frozen:
                self.gradients[module] = self._before("gradients", module, "weight", dims)

    def _before(self, kind, module, name, dims):
        address, size = next(self._addresses), 2 * prod(dims)
        self.live[address] = size
        self.allocated += size
        self.census.append([address, size, kind, module, name, dims, "bfloat16"])
        return address

    def with_census(self, **facts):
        memory = {"gpu": 0, "outside_bytes": 1024 * MIB, "optimizers": ["AdamW"], "before": self.census, **facts}
        self.header.setdefault("kinetoscope", {"format": 1})["memory"] = memory
        return self

    def allocate(self, dims, dtype=BF16):
        size, address = prod(dims) * (4 if dtype == FP32 else 2), next(self._addresses)
        self.now += 0.25
        if self.allocated + self.unused + size > self.limit:
            totals = {"Total Allocated": self.allocated, "Total Reserved": self.allocated + self.unused}
            device = {"Device Type": 1, "Device Id": 0}
            self.event("cpu_instant_event", "[OutOfMemory]", self.now, 0, Bytes=size, **totals, **device)["ph"] = "i"
            raise RanOut
        self.live[address] = size
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        self.memory(self.now, size, self.allocated, address, self.allocated + self.unused)
        return address

    def free(self, *addresses):
        for address in addresses:
            self.now += 0.25
            self.allocated -= (size := self.live.pop(address))
            self.memory(self.now, -size, self.allocated, address, self.allocated + self.unused)

    def make(self, op, inputs, result, dtype=BF16, input_dtype=BF16, seq=None, gpu=None):
        """An op that allocates its result, and takes 10 µs for each MiB of it."""
        start = self.now
        try:
            address = self.allocate(result, dtype)
            self.now += 0.25
            kernel = "gemm_bf16" if op in ("aten::linear", "aten::mm") else "some_kernel"
            self.launch(None, kernel, gpu or 10 * self.live[address] / MIB)
        finally:
            self.now += 0.5
            self.op(op, start, self.now - start, dims=inputs, dtype=input_dtype, seq=seq)
        return address

    def in_module(self, path, category="layer"):
        return self._closing(f"module/{category}/{path}")

    @contextmanager
    def _closing(self, name):
        """A range that an error closes too."""
        start = self.now
        self.now += 1
        try:
            yield
        finally:
            self.now += 1
            self.range(name, start, self.now - start)

    def layer(self, index, batch):
        """Its sequence number, what it saves, and its result."""
        narrow, wide, seq = [batch, LENGTH, WIDTH], [batch, LENGTH, HIDDEN], next(self._sequences)
        with self.in_module(f"layers.{index}"):
            with self.in_module(f"layers.{index}.fc", "mlp"):
                hidden = self.make("aten::linear", [narrow, WEIGHT], wide, seq=seq)
            activated = self.make("aten::gelu", [wide], wide)
            return seq, [hidden, activated], self.make("aten::add", [narrow, narrow], narrow)

    def store(self, module):
        if module in self.frozen:
            return
        node = "torch::autograd::AccumulateGrad"
        with self.in_op(f"autograd::engine::evaluate_function: {node}"), self.in_op(node, dims=[WEIGHTS[module]]):
            if module in self.gradients:
                self.free(self._fresh)
            else:
                self.gradients[module] = self._fresh

    def weight_gradient(self, module, batch):
        if module not in self.frozen:
            rows, columns = WEIGHTS[module]
            inputs = [[rows, batch * LENGTH], [batch * LENGTH, columns]]
            self._fresh = self.make("aten::mm", inputs, WEIGHTS[module], gpu=20 * batch)

    def passes(self, batch):
        narrow, logits = [batch, LENGTH, WIDTH], [batch, LENGTH, CLASSES]
        results, layers = [self.make("aten::to", [narrow], narrow)], []
        for index in range(LAYERS):
            seq, saved, result = self.layer(index, batch)
            self.free(*(saved if index in self.checkpointed else ()))
            layers.append((seq, saved))
            results.append(result)
        head_seq, loss_seq = next(self._sequences), next(self._sequences)
        with self.in_module("head", "head"):
            low = self.make("aten::linear", [narrow, HEAD], logits, seq=head_seq)
        with self.line(12):
            if self.leak:
                self.make("aten::mean", [logits], [self.leak, MIB // 2])
        saved_by_loss = self.make("aten::cross_entropy_loss", [logits], logits, FP32, seq=loss_seq)
        self.free(low)
        if self.zeroing == "late":
            self.zero_grad()

        with self.in_node("NllLossBackward0", loss_seq):
            first = self.make("aten::nll_loss_backward", [logits], logits, FP32, FP32)
            second = self.make("aten::_log_softmax_backward_data", [logits, logits], logits, FP32, FP32)
            self.free(first, saved_by_loss)
        with self.in_node("MmBackward0", head_seq):
            self.weight_gradient("head", batch)
            self.free(second, results.pop())
        self.store("head")
        for index, (seq, saved) in reversed(list(enumerate(layers))):
            with self.in_node("MmBackward0", seq):
                if index in self.checkpointed:
                    _, saved, result = self.layer(index, batch)
                    self.free(result)
                self.free(self.make("aten::gelu_backward", [[batch, LENGTH, HIDDEN]], [batch, LENGTH, HIDDEN]))
                self.weight_gradient(f"layers.{index}.fc", batch)
                self.free(*saved, results.pop())
            self.store(f"layers.{index}.fc")

    def zero_grad(self):
        with self.inside("Optimizer.zero_grad#AdamW.zero_grad"):
            if self.zeroing == "in_place":
                self.launch("aten::_foreach_zero_", "multi_tensor_apply_kernel<ZeroFunctor>")
            else:
                self.free(*self.gradients.values())
                self.gradients.clear()

    def update(self):
        if not self.foreach:
            return super().update()
        with self._closing("Optimizer.step#AdamW.step"):
            self.free(*[self.make("aten::_foreach_sqrt", [], dims) for dims in WEIGHTS.values()])
        return None

    def train_on(self, *batches, accumulate=1):
        """One step for each batch size, until one runs out of memory."""
        for batch in batches:
            start = self.now
            try:
                with self.one_step():
                    for _ in range(accumulate):
                        self.passes(batch)
                    self.update()
                    if self.zeroing != "late":
                        self.zero_grad()
            except RanOut:
                self.step(self._number, start, self.now + 5 - start)
                break
        return self


def in_mib(result, table, key, column):
    return {name: size and size / MIB for name, size in result.table(table).select(key, column).rows()}


def findings(result):
    return {row["code"]: row for row in result.table("findings").rows(named=True)}
