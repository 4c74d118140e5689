"""Made jobs whose memory can be summed by hand. Sizes are MiB, and times microseconds."""

from tests.builders import AUTOGRAD, TraceBuilder

MIB = 1 << 20
WEIGHT = 50  # of each of the two layers
RESERVED = 2000
_LIMITS = {"gpu": 0, "total_bytes": 10_000 * MIB, "outside_bytes": 1000 * MIB}


class _Allocator:
    def __init__(self, trace, level):
        self.trace, self.level, self.live, self.count = trace, level, {}, 0

    def take(self, at, name, size):
        self.count += 1
        self.live[name] = size, 1000 + self.count
        self._record(at, *self.live[name])

    def free(self, at, name):
        size, address = self.live.pop(name)
        self._record(at, -size, address)

    def _record(self, at, change, address):
        self.level += change
        self.trace.memory(at, change * MIB, self.level * MIB, address, RESERVED * MIB)


def block(address, size, kind, module, name="weight"):
    return [address, size * MIB, kind, module, name, [size * MIB // 4], "float32"]


def holding(activations=200, update=20, allowed=None, path="layers.{}.mlp", weights="", failing=None, **facts):
    """Two steps of 1,000. Each layer keeps its `activations` from forward until its backward frees them.

    The loss adds 10 as backward begins, and the optimizer holds `update` for a moment, so by default the peak is in
    backward: 100 + 400 + 10. `weights` follows the path of their modules in the census. With `failing`, a third
    step asks for that much after its forward, and dies.
    """
    census = [block(1 + layer, WEIGHT, "parameters", path.format(layer) + weights) for layer in range(2)]
    memory = _LIMITS | {"before": census, "after": census, "allowed_bytes": allowed and allowed * MIB}
    trace = TraceBuilder(kinetoscope={"format": 1, "memory": memory, **facts})
    allocator = _Allocator(trace, 2 * WEIGHT)

    def forward(start, size):
        for layer in range(2):
            at = start + 100 + 100 * layer
            trace.range(f"module/mlp/{path.format(layer)}", at - 10, 50)
            trace.op("aten::mm", at - 5, 20, dims=[[8, 16], [16, 32]], seq=start + layer)
            trace.kernel("sgemm", at + 5, 20, launch=at + 1)
            allocator.take(at, layer, size)

    for step, start in enumerate((0, 1000)):
        trace.step(step, start, 1000)
        forward(start, activations)
        for at, layer in ((start + 500, 1), (start + 600, 0)):
            trace.node("MmBackward0", at - 10, 50, seq=start + layer)
            trace.kernel("sgemm", at + 5, 20, launch=at + 1, tid=AUTOGRAD)
            first = len(trace.events)
            allocator.take(at, "temporary", 10)
            allocator.free(at + 10, "temporary")
            allocator.free(at + 20, layer)
            for event in trace.events[first:]:
                event["tid"] = AUTOGRAD
        trace.range("Optimizer.step#SGD.step", start + 790, 120)
        trace.op("aten::add_", start + 795, 110)
        trace.kernel("add", start + 805, 20, launch=start + 801)
        allocator.take(start + 800, "update", update)
        allocator.free(start + 900, "update")
    if failing:
        trace.header["kinetoscope"]["stopped_by"] = "OutOfMemoryError"
        trace.range("unfinished step", 2000, 400)
        forward(2000, 2 * activations)
        _refused(trace, 2300, failing, allocator.level)
    return trace


def _refused(trace, at, requested, allocated):
    trace.memory(at, requested * MIB, allocated * MIB, 0, RESERVED * MIB)
    trace.events[-1]["name"] = "[OutOfMemory]"


def failure(step, activations=900, requested=500, module="layers.{}.mlp"):
    """`capture`'s record of a job that held its weights, and these activations in each layer."""
    blocks = [block(1 + layer, WEIGHT, "parameters", module.format(layer)) for layer in range(2)]
    blocks += [block(3 + layer, activations, "activations", module.format(layer), "MmBackward0") for layer in range(2)]
    sizes = {"requested": requested, "allocated": 2 * (WEIGHT + activations), "reserved": RESERVED}
    record = {"step": step, "phase": "forward", "batch_size": 8, "blocks": blocks}
    return record | {f"{name}_bytes": size * MIB for name, size in sizes.items()}


def only_failure(**record):
    """What `capture` leaves of a job that runs out in step 0, under a cap of 2,000: no op and no GPU event."""
    memory = _LIMITS | {"allowed_bytes": RESERVED * MIB}
    facts = {"format": 1, "stopped_by": "OutOfMemoryError", "memory": memory, "out_of_memory": failure(0, **record)}
    trace = TraceBuilder(kinetoscope=facts)
    trace.range("unfinished step", 0, 1)
    return trace
