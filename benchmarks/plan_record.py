"""Record a training loop with several faults, and time it as they are fixed one by one. Needs a CUDA GPU.

    python benchmarks/plan_record.py FOLDER MODEL           # FOLDER/MODEL.pt.trace.json.gz, of the loop with no fix
    python benchmarks/plan_record.py FOLDER MODEL CODE...   # first FOLDER/MODEL.measured.json, then the same trace

MODEL is roberta, which needs transformers, or convnext, which needs timm. The codes are those of findings, in the
plan's order. The loop is timed with no fix, with the first, with the first two, and so on.
"""

import argparse
import gc
import itertools
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import capture
from benchmarks import plan_loop
from benchmarks.plan_loop import COMMON_CODES, COMPILING, OF_THE_MODEL, PREFETCH_FACTOR, WORKERS, Loop
from benchmarks.plan_models import JOBS, Fixes

WARM_STEPS = 4  # the first compiles, the second captures CUDA graphs
LEAD_STEPS = 2  # refill the allocator's cache, and let the host get ahead
TIMED_STEPS = 8
REFILL_S = 1.0  # for which a loader's workers may go on after their process's turn

_loops: dict[Fixes, Loop] = {}  # those of this process


def warm(name: str, fixes: Fixes) -> None:
    loop = _loops[fixes] = Loop(JOBS[name], fixes)
    for _ in range(WARM_STEPS):
        loop.step()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # the other processes need the memory


def steady_step_us(fixes: Fixes) -> float:
    """The period on the GPU's clock, which needs no sync at either end."""
    loop, lead, timed = _loops[fixes], LEAD_STEPS, TIMED_STEPS
    if loop.workers:  # they deliver in bursts, so only whole bursts give their pace
        lead, timed = WORKERS, 2 * WORKERS
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with loop.running():
        for _ in range(loop.workers * PREFETCH_FACTOR):  # what was loaded during other turns is a head start
            next(loop.batches)
        for steps, event in ((lead, began), (timed, ended)):
            for _ in range(steps):
                loop.step()
            event.record()
        ended.synchronize()
    torch.cuda.empty_cache()
    return round(began.elapsed_time(ended) * 1e3 / timed, 1)


def time_in_turn(variants: list[Fixes], away: dict[Fixes, Executor]) -> Iterator[float]:
    for home, group in itertools.groupby(variants, away.get):
        for fixes in group:
            yield home.submit(steady_step_us, fixes).result() if home else steady_step_us(fixes)
        if "dataloader" in fixes:
            time.sleep(REFILL_S)


def forget_loops() -> None:
    _loops.clear()
    plan_loop.shared_model.cache_clear()
    plan_loop.shared_batches.cache_clear()
    gc.collect()


def measure(name: str, codes: list[str], round_count: int, path: Path) -> None:
    """Each compiled model has a process of its own, so that all compile at once. Only one loop is timed at a time."""
    orders = [codes[:count] for count in range(len(codes) + 1)]
    variants = [frozenset(fixed) for fixed in orders]
    began = time.monotonic()
    with ExitStack() as stack:
        homes = {
            model: stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            for model in {fixes & OF_THE_MODEL for fixes in variants if fixes & COMPILING}
        }
        for home in homes.values():
            stack.callback(home.submit, forget_loops)
        away = {fixes: homes[fixes & OF_THE_MODEL] for fixes in variants if fixes & COMPILING}
        warming = [home.submit(warm, name, fixes) for fixes, home in away.items()]
        for fixes in variants:
            if fixes not in away:
                warm(name, fixes)
        for warmed in warming:
            warmed.result()

        rounds = []
        for number in range(1, round_count + 1):
            print(f"{time.monotonic() - began:.0f} s: round {number} of {round_count}", file=sys.stderr)
            rounds.append(list(time_in_turn(variants, away)))
            write_medians(path, orders, rounds)  # each time, so that a run that is cut short leaves its rounds
    forget_loops()  # or their memory would count in the trace's peak


def write_medians(path: Path, orders: list[list[str]], rounds: list[list[float]]) -> None:
    rows = [
        {"fixed": fixed, "step_us": statistics.median(times), "range_us": [min(times), max(times)]}
        for fixed, times in zip(orders, zip(*rounds, strict=True), strict=True)
    ]
    path.write_text(json.dumps(rows, indent=1) + "\n")


def record(folder: Path, name: str) -> None:
    loop = Loop(JOBS[name], frozenset())
    capture.trace(loop.step, folder, calls=3, model=loop.model, label=name, samples_per_step=loop.job.batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=JOBS)
    parser.add_argument("codes", nargs="*")
    parser.add_argument("--rounds", type=int, default=3, help="times that each loop is timed (default: 3)")
    arguments = parser.parse_args()
    folder, name, codes = arguments.folder, arguments.model, arguments.codes
    known = (*COMMON_CODES, *JOBS[name].own_codes)
    if unknown := [code for code in codes if code not in known]:
        parser.error(f"{name} has no fix for {unknown[0]}; it has {', '.join(known)}")
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU, and torch sees none")

    folder.mkdir(parents=True, exist_ok=True)
    if codes:  # first, since the profiler leaves launches slower
        measure(name, codes, arguments.rounds, folder / f"{name}.measured.json")
    record(folder, name)


if __name__ == "__main__":
    main()
