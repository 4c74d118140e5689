"""A model on a simulated A100, as a list of ops. Backward has one node for each, in reverse. Times are microseconds."""

from math import hypot, prod
from typing import NamedTuple

from tests.builders import BF16
from tests.findings.loop import Loop

FP32 = "float"
BYTES_PER_US, FLOPS_PER_US = 1555e3, {"bf16": 312e6, "tf32": 156e6}
SGEMM, VECTORIZED = "ampere_sgemm_128x64_nn", "void vectorized_elementwise_kernel<4, Functor>"
UPDATE_US = 100


class Op(NamedTuple):
    name: str
    dims: list
    gpu: float
    kernel: str = VECTORIZED
    dtype: str = BF16
    backward: int = 0  # launches, each like that of forward


def product(rows, inner, columns, gpu, dtype=BF16, backward=0):
    return Op(
        "aten::mm", [[rows, inner], [inner, columns]], gpu, SGEMM if dtype == FP32 else "gemm_bf16", dtype, backward
    )


def gemm_us(rows, inner, columns, precision="bf16", slowdown=1):
    """As the manual gives it: 3.4 µs, and 1.19 times its FLOPs and its bytes at their peaks, added as squares."""
    moved = (rows * inner + inner * columns + rows * columns) * (2 if precision == "bf16" else 4)
    computing = 2 * rows * inner * columns / FLOPS_PER_US[precision]
    return 3.4 + 1.19 * hypot(computing * slowdown, moved / BYTES_PER_US * slowdown**0.5)


def cast_us(*dims):
    """Four bytes and two for each element, at two thirds of the bandwidth."""
    return 2 + 6 * prod(dims) / (BYTES_PER_US * 2 / 3)


def net(*ops, host=2, passes=1, before=None, **settings):
    """An op may also be a function of the loop."""
    loop = Loop(**settings)
    for _ in range(3):
        with loop.one_step():
            if before:
                before(loop)
            for _ in range(passes):
                _one_pass(loop, ops, host)
            loop.update()
    return loop


def _one_pass(loop, ops, host):
    made = []
    for op in ops:
        if callable(op):
            op(loop)
            continue
        loop._sequence += 1
        loop.launch(op.name, op.kernel, op.gpu, host, dims=op.dims, dtype=op.dtype, seq=loop._sequence)
        made.append((op, loop._sequence))
    for op, sequence in reversed(made):
        with loop.in_node("SomeBackward0", sequence):
            for _ in range(op.backward):
                loop.launch(op.name, op.kernel, op.gpu, host, dims=op.dims, dtype=op.dtype)


def gpu_after(trace, folder, *actions):
    """Without the update, which no action here changes."""
    return trace.load(folder).whatif(apply=actions).summary["predicted_gpu_us"] - UPDATE_US


def plan(trace, folder):
    return trace.load(folder).table("plan").rows(named=True)


def actions_in(rows):
    return [row["action"] for row in rows]
