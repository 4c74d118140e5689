"""Time training loops after some actions, and trace them. Needs a CUDA GPU, transformers, timm and torch_geometric.

    python -m benchmarks.actions.record FOLDER qwen regnet              # each action that the model allows
    python -m benchmarks.actions.record FOLDER neox:autocast,sdpa       # a plan: with none, the first, the first two

It writes FOLDER/MODEL.json, and traces named MODEL+ACTION+….pt.trace.json.gz. Each model has a process of its own, so
that all compile at once. Only one runs while it is timed, and none has run a profiler by then.
"""

import argparse
import gc
import json
import multiprocessing
import statistics
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import torch

import capture
from benchmarks.actions.loop import Loop, forget_models
from benchmarks.actions.models import JOBS
from capture.files import update_facts

LEAD_STEPS, TIMED_STEPS = 3, 5  # the first make the optimizer's state, fill the allocator's cache and record graphs
Variant = tuple[str, ...]


class Trial(NamedTuple):
    name: str
    timed: list[Variant]
    traced: list[Variant]


def trial_of(text: str, without: list[str]) -> Trial:
    name, is_plan, listed = text.partition(":")
    if is_plan:
        plan = tuple(filter(None, listed.split(",")))
        return Trial(name, [plan[:count] for count in range(len(plan) + 1)], list(dict.fromkeys([plan, ()])))
    allows = JOBS[name].allows
    tuned = ("autocast", "fused_optimizer", *(["sdpa"] if "sdpa" in allows else []))
    more = (
        "compile",
        "compile,cuda_graphs",
        *(one for one in allows if one != "sdpa"),
        "batch_factor=4",
        "cuda_graphs",
    )
    timed = [*((*tuned, *one.split(",")) for one in more if one not in without), (), ("tf32",), tuned]
    traced = [one for one in timed if one in ((), tuned) or one[-1] in ("compile", "channels_last")]
    in_fp32 = [("channels_last",)] if "channels_last" in allows and "channels_last" not in without else []
    return Trial(name, timed + in_fp32, traced)


def _tidy() -> None:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()  # the other processes need the memory


def warm(trial: Trial) -> None:
    """Compiles, and loads the libraries' kernels."""
    # A second step would record the model's graphs, whose memory the allocator counts only then.
    compiled = {frozenset(one) - {"fused_optimizer"}: one for one in trial.timed if "compile" in one}
    for actions in compiled.values() or trial.timed[-1:]:
        Loop(JOBS[trial.name], actions).step()
        _tidy()
    gc.freeze()  # or each collection would walk through the compiler's objects


def _turn(name: str, actions: Variant) -> tuple[float, int]:
    """The step on the GPU's clock, which needs no sync at either end, and the allocated peak."""
    _tidy()
    torch.cuda.reset_peak_memory_stats()
    loop = Loop(JOBS[name], actions)
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for steps, event in ((LEAD_STEPS, began), (TIMED_STEPS, ended)):
        for _ in range(steps):
            loop.step()
        event.record()
    ended.synchronize()
    return round(
        began.elapsed_time(ended) * 1e3 / TIMED_STEPS, 1
    ), torch.cuda.max_memory_allocated() - loop.others_bytes


def _timed(name: str, variants: list[Variant], rounds: int) -> list[dict[str, Any]]:
    turns = zip(*([_turn(name, actions) for actions in variants] for _ in range(rounds)), strict=True)
    rows = []
    for actions, own in zip(variants, turns, strict=True):
        steps_us, peaks = zip(*own, strict=True)
        rows.append({"actions": actions, "step_us": statistics.median(steps_us), "steps_us": steps_us, "peaks": peaks})
    return rows


def _trace(folder: Path, name: str, row: dict[str, Any]) -> None:
    loop = Loop(JOBS[name], row["actions"])
    forget_models(but=loop.model)
    _tidy()
    label = "+".join([name, *row["actions"]])
    path = capture.trace(loop.step, folder / "new", calls=2, warmup=LEAD_STEPS, model=loop.model, memory=True)
    assert path
    # A profiler leaves the host slower, so the trace gets the times from before the first one.
    times = {"unprofiled_step_us": row["step_us"], "unprofiled_steps_us": row["steps_us"]}
    update_facts(path, times | {"unprofiled_after_profiler": False})
    path.rename(folder / f"{label}.pt.trace.json.gz")


def measure(folder: Path, trial: Trial, rounds: int) -> None:
    """A capture that fails spoils its process, so a graph of the whole step comes last, unless it is to be traced."""
    name = trial.name
    last = [one for one in trial.timed if "cuda_graphs" in one and "compile" not in one and one not in trial.traced]
    rows = _timed(name, [one for one in trial.timed if one not in last], rounds)
    try:
        by_actions = {row["actions"]: row for row in rows}
        for actions in trial.traced:
            _trace(folder, name, by_actions[actions])
        forget_models()
        rows += _timed(name, last, 1)
    finally:
        found = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "runs": rows}
        (folder / f"{name}.json").write_text(json.dumps(found, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+", help=", ".join(JOBS))
    parser.add_argument("--rounds", type=int, default=3, help="times that each loop is timed, in turns (default: 3)")
    parser.add_argument("--without", nargs="*", default=[], metavar="ACTION", help="leave these out, such as compile")
    options, began = parser.parse_args(), time.monotonic()
    options.folder.mkdir(parents=True, exist_ok=True)
    trials = [trial_of(text, options.without) for text in options.models]
    homes = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in trials]
    warming = [home.submit(warm, trial) for home, trial in zip(homes, trials, strict=True)]
    wait(warming)
    for home, trial, warmed in zip(homes, trials, warming, strict=True):
        print(f"{time.monotonic() - began:.0f} s: {trial.name}", file=sys.stderr)
        if error := warmed.exception() or home.submit(measure, options.folder, trial, options.rounds).exception():
            traceback.print_exception(error)  # the other models go on
        home.shutdown(wait=False)


if __name__ == "__main__":
    main()
