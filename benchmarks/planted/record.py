"""Time and record the jobs with a planted cause. Needs a CUDA GPU of 80 GB, transformers, timm, pandas and tensorboard.

    python -m benchmarks.planted.record FOLDER [ROUND...]

FOLDER/roundR.tar holds each job's roundR_jobN.pt.trace.json.gz, and its answer in roundR_jobN.truth.json. What is
printed gives no cause away: a job that fails leaves its traceback in the tar, as roundR_jobN.error.txt.
"""

import argparse
import gc
import importlib
import inspect
import json
import multiprocessing
import os
import statistics
import sys
import tarfile
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from capture import Window

from .common import PERIOD, Step

Job = Callable[[bool], Step]

ROOT = Path(__file__).resolve().parents[2]
ROUNDS = (1, 2, 3, 4, 5, 6, 7)
TURNS = 3
LEAD_STEPS = 2  # let the host get ahead
FIRST_TRACED = 10
JOB_LIMIT_S = 75


def mean_step_us(step: Step) -> float:
    """The mean over a whole period on the GPU's clock, which needs no sync at either end."""
    began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for number in range(-LEAD_STEPS, PERIOD):
        if number == 0:
            began.record()
        step.run(PERIOD + number)
    ended.record()
    ended.synchronize()
    return round(began.elapsed_time(ended) * 1e3 / PERIOD, 1)


def time_in_turns(planted: Step, fixed: Step) -> tuple[list[float], list[float]]:
    turns = [(mean_step_us(planted), mean_step_us(fixed)) for _ in range(1 + TURNS)][1:]  # the first warms up
    return [turn[0] for turn in turns], [turn[1] for turn in turns]


def planted_lines(job: Job) -> list[int]:
    lines, first = inspect.getsourcelines(job)
    return [number for number, line in enumerate(lines, first) if line.rstrip().endswith("# planted")]


def record(job: Job, stem: Path) -> None:
    torch.manual_seed(0)
    planted = job(False)
    planted_us, fixed_us = time_in_turns(planted, job(True))  # first, since the profiler leaves launches slower
    gc.collect()  # or the fixed job's memory would count in the trace's peak
    truth = {
        "cause": " ".join((job.__doc__ or "").split()),
        "file": Path(inspect.getfile(job)).resolve().relative_to(ROOT).as_posix(),
        "lines": planted_lines(job),
        "planted_step_us": statistics.median(planted_us),
        "fixed_step_us": statistics.median(fixed_us),
        "planted_range_us": [min(planted_us), max(planted_us)],
        "fixed_range_us": [min(fixed_us), max(fixed_us)],
        "device": torch.cuda.get_device_name(),
        "torch": torch.__version__,
    }
    stem.with_suffix(".truth.json").write_text(json.dumps(truth, indent=1) + "\n")
    print(f"{stem.name}: planted {truth['planted_step_us']:.0f} µs, fixed {truth['fixed_step_us']:.0f} µs", flush=True)

    with Window(stem.parent, model=planted.model, label=stem.name, start=FIRST_TRACED, steps=PERIOD) as window:
        for number in range(FIRST_TRACED + PERIOD):
            planted.run(number)
            window.step()
    if window.path is None:
        raise RuntimeError("capture wrote no trace")
    window.path.rename(stem.with_suffix(".pt.trace.json.gz"))


def record_quietly(job: Job, stem: Path, scratch: str) -> None:
    """Warnings and tracebacks quote the guilty line, so neither is printed."""
    warnings.simplefilter("ignore")
    tempfile.tempdir = scratch  # what the job writes goes when it ends
    try:
        record(job, stem)
    except Exception:
        stem.with_suffix(".error.txt").write_text(traceback.format_exc())
        sys.exit(1)


def record_in_fork(job: Job, stem: Path) -> bool:
    """A fork has the imports, which are slow, and nothing of another job's CUDA context or profiler."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        process = multiprocessing.get_context("fork").Process(target=record_quietly, args=(job, stem, scratch))
        process.start()
        process.join(JOB_LIMIT_S)
        process.kill()
        process.join()
    succeeded = process.exitcode == 0
    outcome = "done" if succeeded else f"FAILED with status {process.exitcode}"
    print(f"{stem.name}: {outcome} after {time.monotonic() - began:.0f} s", flush=True)
    return succeeded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rounds", nargs="*", type=int, metavar="ROUND", help="1 to 7 (default: all)")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="only these jobs, such as round2_job4")
    arguments = parser.parse_args()
    if not set(arguments.rounds) <= set(ROUNDS):
        parser.error("the rounds are 1 to 7")
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # the usual check starts CUDA, which a fork cannot use
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU, and torch sees none")

    arguments.folder.mkdir(parents=True, exist_ok=True)
    successes = []
    for round_number in arguments.rounds or ROUNDS:
        jobs = importlib.import_module(f".round_{round_number}", __package__).JOBS
        with tempfile.TemporaryDirectory() as loose:
            for job_number, job in enumerate(jobs, 1):
                name = f"round{round_number}_job{job_number}"
                if not arguments.only or name in arguments.only:
                    successes.append(record_in_fork(job, Path(loose) / name))
            if paths := sorted(Path(loose).iterdir()):
                with tarfile.open(arguments.folder / f"round{round_number}.tar", "w") as archive:
                    for path in paths:
                        archive.add(path, path.name)
    sys.exit(0 if successes and all(successes) else 1)


if __name__ == "__main__":
    main()
