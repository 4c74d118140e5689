"""Running one step over several sizes or variants."""

from __future__ import annotations

import csv
import gc
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .calls import trace
from .cases import Build, Key, build_case, named_leaves
from .facts import rank_and_world_size
from .files import prepare_folder, set_aside, trace_path
from .messages import say
from .settings import DEFAULT_START, Options, Settings, require_count
from .timing import Timing, begin_call, benchmark

if TYPE_CHECKING:
    from typing_extensions import Unpack

RESULTS_FILE = "sweep.csv"


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    """What one case gave. One that ran out of memory has no trace, and no timing unless it got that far."""

    case: str | float
    timing: Timing | None
    path: Path | None
    out_of_memory: bool


def sweep(
    build: Build[Key],
    cases: Iterable[Key],
    out: str | os.PathLike[str],
    *,
    repeats: int = 5,
    calls: int = 1,
    warmup: int = DEFAULT_START,
    **options: Unpack[Options],
) -> list[SweepResult]:
    """Time `repeats` calls and trace `calls` calls of the step that `build(case)` returns, for each case.

    A case is a size (a number) or a variant (a name). The folder gets a trace for each, and sweep.csv.
    """
    require_count("repeats", repeats, least=1)
    require_count("calls", calls, least=1)
    require_count("warmup", warmup, least=0)
    folder, (rank, _) = Path(out).expanduser(), rank_and_world_size()
    plans = [(key, _options_of(key, options)) for key in cases]
    paths = [trace_path(folder, Settings.of(plan), rank) for _, plan in plans]
    if not paths or len(set(paths)) < len(paths):
        raise ValueError(f"give one case or more, each with a file name of its own, not {[key for key, _ in plans]}")
    prepare_folder(folder)

    results: list[SweepResult] = []
    for (key, plan), path in zip(plans, paths, strict=True):
        gc.collect()  # the last case's tensors would count towards this one's peak
        torch.cuda.empty_cache()
        result = _measure(build, key, folder, repeats, calls, warmup, plan)
        if result.out_of_memory:
            set_aside(path)  # a partial or older trace would pass for this case's
        say(f"{key}: {'out of memory' if result.out_of_memory else result.timing}")
        results.append(result)
        if not rank:
            _write_results(folder / RESULTS_FILE, results)
    return results


def _options_of(key: str | float, options: Options) -> Options:
    return {**options, "label": key} if isinstance(key, str) else {**options, "size": key}


def _measure(
    build: Build[Key], key: Key, folder: Path, repeats: int, calls: int, warmup: int, options: Options
) -> SweepResult:
    timing = None
    try:
        case = build_case(build, key)
        leaves = list(named_leaves(case).values())
        timing = benchmark(case.step, warmup=warmup, repeats=repeats, reset_grads=leaves)

        def step() -> None:
            begin_call(leaves)
            case.step()

        own = {name: getattr(case, name) for name in ("model", "tokens_per_step", "samples_per_step")}
        merged: Any = {**options, **{name: value for name, value in own.items() if value is not None}}
        path = trace(step, folder, calls=calls, warmup=warmup, **merged)
    except (RuntimeError, MemoryError) as error:
        if not _is_out_of_memory(error):
            raise
        return SweepResult(case=key, timing=timing, path=None, out_of_memory=True)
    return SweepResult(case=key, timing=timing, path=path, out_of_memory=False)


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU allocator and cuBLAS raise a plain RuntimeError.
    signs = ("DefaultCPUAllocator", "out of memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def _write_results(path: Path, results: list[SweepResult]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["case", "status", "best_us", "median_us", "peak_allocated_bytes", "trace"])
        for result in results:
            timing = result.timing
            figures = (
                [round(timing.min_ms * 1e3, 1), round(timing.median_ms * 1e3, 1), timing.peak_allocated_bytes]
                if timing
                else [None] * 3
            )
            status = "out_of_memory" if result.out_of_memory else "ok"
            table.writerow([result.case, status, *figures, result.path and result.path.name])
