"""Time capture's census inside a job on a GPU, and compare it with the bytes of the job's own tensors.

python -m benchmarks.memory_jobs.census_cost benchmarks/memory_jobs/fsdp2.py --steps 5
"""

import itertools
import runpy
import statistics
import sys
import timeit
from collections.abc import Callable, Iterable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from capture.census.allocator import allocated_and_peak, take_snapshot
from capture.census.take import take_census
from capture.models import model_holding, optimized

STEADY_STEP = 3


def median_ms(function: Callable[[], object], calls: int = 1) -> float:
    return statistics.median(timeit.repeat(function, repeat=5, number=calls)) / calls * 1e3


def bytes_on_gpu(tensors: Iterable[torch.Tensor | None]) -> int:
    local = (getattr(tensor, "_local_tensor", tensor) for tensor in tensors if tensor is not None)
    return sum(tensor.nbytes for tensor in local if tensor.is_cuda)


def report(optimizer: Optimizer) -> None:
    model = model_holding(optimized([optimizer]))
    assert model is not None
    census = take_census(0, model)
    rows = census.rows(take_snapshot(0)) or []
    for kind, tensors in {
        "parameters": model.parameters(),
        "gradients": (parameter.grad for parameter in model.parameters()),
        "optimizer_state": (tensor for state in optimizer.state.values() for tensor in state.values()),
    }.items():
        print(f"{kind}: tensors {bytes_on_gpu(tensors)}, blocks {sum(row.bytes for row in rows if row.kind == kind)}")
    print(f"allocated {torch.cuda.memory_allocated()}, blocks {sum(row.bytes for row in rows)}")
    print(f"{len(census.paths)} modules")
    print(f"search: {median_ms(lambda: take_census(0, model).rows(take_snapshot(0))):.0f} ms")
    print(f"second look: {median_ms(lambda: take_census(0, model, like=census).rows(take_snapshot(0))):.0f} ms")
    print(f"snapshot: {median_ms(lambda: take_snapshot(0)):.1f} ms")
    print(f"end of a step: {median_ms(lambda: allocated_and_peak(0), 1000) * 1e3:.0f} µs")


def main() -> None:
    steps = itertools.count()
    register_optimizer_step_post_hook(lambda optimizer, *_: report(optimizer) if next(steps) == STEADY_STEP else None)
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
