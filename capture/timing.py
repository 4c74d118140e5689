"""Timing a function without a trace."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import nn

from .devices import Clock, synchronize
from .dynamo import begin_graph_step
from .memory import peak_of_call
from .settings import require_count

# More than one cache's worth, since the cache does not always evict its oldest lines.
_FLUSH_L2_SIZES = 4
# For a torch that does not give the size. An H100 has 50 MB.
_ASSUMED_L2_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The times of a benchmark's repetitions. `peak_allocated_bytes` is None without a GPU."""

    samples_ms: tuple[float, ...]
    peak_allocated_bytes: int | None

    @property
    def min_ms(self) -> float:
        return min(self.samples_ms)

    @property
    def max_ms(self) -> float:
        return max(self.samples_ms)

    @property
    def mean_ms(self) -> float:
        return statistics.fmean(self.samples_ms)

    @property
    def median_ms(self) -> float:
        return statistics.median(self.samples_ms)

    @property
    def iterations_per_s(self) -> float:
        return 1e3 / self.mean_ms

    def quantile_ms(self, fraction: float) -> float:
        """The time that this fraction (0 to 1) of the samples stays under, interpolated linearly."""
        if not 0 <= fraction <= 1:
            raise ValueError(f"a quantile is a fraction from 0 to 1, not {fraction!r}")
        return torch.tensor(self.samples_ms, dtype=torch.float64).quantile(fraction).item()

    def __str__(self) -> str:
        peak = "" if self.peak_allocated_bytes is None else f", peak {self.peak_allocated_bytes / 2**20:,.0f} MiB"
        return (
            f"median {self.median_ms:.4g} ms (min {self.min_ms:.4g}, mean {self.mean_ms:.4g}, max {self.max_ms:.4g}; "
            f"{len(self.samples_ms)} runs), {self.iterations_per_s:,.1f} iterations/s{peak}"
        )


def benchmark(
    function: Callable[[], object],
    *,
    warmup: int = 3,
    repeats: int | None = None,
    seconds: float | None = None,
    flush_l2: bool = True,
    reset_grads: nn.Module | Iterable[torch.Tensor] = (),
) -> Timing:
    """Time single calls, each to the end of its GPU work.

    It stops after `repeats` calls or `seconds` seconds, whichever comes first; with neither, after one second.
    The gradients of `reset_grads` are set to None before every call, outside the timed part.
    On a GPU, one more call follows the warm-up, to find the peak of memory.
    """
    require_count("warmup", warmup, least=0)
    if repeats is not None:
        require_count("repeats", repeats, least=1)
    if seconds is None:
        seconds = math.inf if repeats else 1.0
    elif not 0 < seconds < math.inf:
        raise ValueError(f"seconds must be a number above 0, not {seconds!r}")
    if isinstance(reset_grads, nn.Module):
        reset_grads = reset_grads.parameters()
    leaves = [reset_grads] if isinstance(reset_grads, torch.Tensor) else list(reset_grads)

    for _ in range(warmup):
        begin_call(leaves)
        function()
    begin_call(leaves)

    clock, peak, flush = Clock(), None, None
    if clock.gpu is not None:
        peak = peak_of_call(function, clock.gpu)
        if flush_l2:
            l2_bytes = getattr(torch.cuda.get_device_properties(clock.gpu), "L2_cache_size", _ASSUMED_L2_BYTES)
            flush = torch.empty(_FLUSH_L2_SIZES * l2_bytes, dtype=torch.uint8, device=torch.device("cuda", clock.gpu))
        synchronize()

    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while not samples or (len(samples) != repeats and time.perf_counter() < deadline):
        begin_call(leaves)
        if flush is not None:
            flush.zero_()
        began = clock.mark()
        function()
        samples.append(began.ms_until(clock.mark()))
    return Timing(samples_ms=tuple(samples), peak_allocated_bytes=peak)


def begin_call(leaves: Iterable[torch.Tensor]) -> None:
    """Drop the last call's gradients, which would turn the next backward into an accumulation."""
    for leaf in leaves:
        leaf.grad = None
    begin_graph_step()
