"""Running one step over several sizes or variants."""

from __future__ import annotations

import csv
import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .cases import Build, Case, Key, build_case, named_leaves
from .compiled.hooks import compiler_hooks
from .facts import rank_and_world_size
from .files import check_folder, set_aside, trace_path, update_facts
from .messages import say
from .settings import DEFAULT_START, Options, Settings, require_count
from .timing import Timing, begin_call, benchmark
from .unprofiled import UnprofiledSteps
from .window import Window, call_in

if TYPE_CHECKING:
    from typing_extensions import Unpack

RESULTS_FILE = "sweep.csv"
# The CPU allocator and cuBLAS raise a plain RuntimeError.
_OUT_OF_MEMORY_SIGNS = ("DefaultCPUAllocator", "out of memory", "ALLOC_FAILED")


@dataclass(kw_only=True)
class SweepResult:
    """What one case gave. One that ran out of memory has no trace, and no timing unless it got that far."""

    case: str | float
    timing: Timing | None = None
    path: Path | None = None
    out_of_memory: bool = False


class _CaseWindow(Window):
    def _watch_memory(self, folder: Path) -> None:
        """A sweep goes on when a case runs out of memory, and says so itself."""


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
    Each case is built twice: all are timed before any is traced, since the profiler leaves launches slower.
    """
    require_count("repeats", repeats, least=1)
    require_count("calls", calls, least=1)
    require_count("warmup", warmup, least=0)
    keys, folder, (rank, _) = list(cases), check_folder(out), rank_and_world_size()
    paths = {key: trace_path(folder, Settings.of(_options_of(key, options)), rank) for key in keys}
    if not keys or len(set(paths.values())) < len(keys):
        raise ValueError(f"give one case or more, each with a file name of its own, not {keys}")
    folder.mkdir(parents=True, exist_ok=True)
    if not rank:
        set_aside(folder / RESULTS_FILE)

    results = {key: SweepResult(case=key) for key in keys}
    unprofiled = {}

    def write_results() -> None:
        if not rank:
            _write_results(folder / RESULTS_FILE, [r for r in results.values() if r.timing or r.out_of_memory])

    with ExitStack() as ending:
        ending.callback(write_results)
        if Settings.of(options).modules:  # a case's second build reuses the code that its first one compiled
            ending.enter_context(compiler_hooks.in_use())
        for key, result in results.items():
            with _memory_of_its_own(result):
                result.timing, unprofiled[key] = _time(build_case(build, key), warmup, repeats)
                say(f"{key}: {result.timing}")
            write_results()  # after every case, since a signal can end the process at any time
        for key, result in results.items():
            if not result.out_of_memory:
                with _memory_of_its_own(result):
                    result.path = _trace(build_case(build, key), folder, warmup, calls, _options_of(key, options))
            if result.path:
                update_facts(result.path, unprofiled[key])
            else:
                set_aside(paths[key])  # a partial or older trace would pass for this case's
            write_results()
    return list(results.values())


def _options_of(key: str | float, options: Options) -> Options:
    return {**options, "label": key} if isinstance(key, str) else {**options, "size": key}


@contextmanager
def _memory_of_its_own(result: SweepResult) -> Iterator[None]:
    """Free what the last case held, and note it in the result if this one runs out."""
    gc.collect()
    torch.cuda.empty_cache()
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        typed = isinstance(error, torch.cuda.OutOfMemoryError | MemoryError)
        if not typed and not any(sign in str(error) for sign in _OUT_OF_MEMORY_SIGNS):
            raise
        result.out_of_memory = True
        say(f"{result.case}: out of memory")


def _time(case: Case, warmup: int, repeats: int) -> tuple[Timing, dict[str, Any]]:
    """Single calls for the result, and the warm-up's calls, which run back to back as traced ones do."""
    leaves = list(named_leaves(case).values())
    steps = UnprofiledSteps()
    for _ in range(warmup):
        begin_call(leaves)
        case.step()
        steps.end_step()
    return benchmark(case.step, warmup=0, repeats=repeats, reset_grads=leaves), steps.facts()


def _trace(case: Case, folder: Path, warmup: int, calls: int, options: Options) -> Path | None:
    leaves = list(named_leaves(case).values())

    def step() -> None:
        begin_call(leaves)
        case.step()

    own = {name: getattr(case, name) for name in ("model", "tokens_per_step", "samples_per_step")}
    merged: Any = {**options, **{name: value for name, value in own.items() if value is not None}}
    return call_in(_CaseWindow(folder, start=warmup, steps=calls, exit=False, **merged), step, warmup + calls)


def _write_results(path: Path, results: list[SweepResult]) -> None:
    if not results:
        return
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
