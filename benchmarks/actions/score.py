"""Print predicted beside measured for what `record` leaves in a folder, for the manual's tables.

python -m benchmarks.actions.score FOLDER          # the errors of each action, and each plan that was followed
python -m benchmarks.actions.score FOLDER OTHER    # `whatif --device`, between two GPUs that ran the same models

A cell has the median error and the worst. A measured step is the median of `record`'s rounds, with no profiler. Only
the models that models.py holds out belong in the manual's tables, since the constants are fitted to the others.
"""

import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import analyze

GIB = 2**30
TUNING = ("autocast", "fused_optimizer", "sdpa")
SUFFIX = ".pt.trace.json.gz"


class Compared(NamedTuple):
    model: str
    actions: list[str]  # those that the trace lacks
    predicted: dict[str, Any]
    step_us: float
    peak_bytes: int | None
    gpu_us: float | None

    @property
    def step_error(self) -> float:
        return self.predicted["predicted_step_us"] / self.step_us - 1

    @property
    def peak_error(self) -> float | None:
        return self.peak_bytes and self.predicted["predicted_peak_bytes"] / self.peak_bytes - 1

    @property
    def gpu_error(self) -> float | None:
        return self.gpu_us and self.predicted["predicted_gpu_us"] / self.gpu_us - 1

    @property
    def is_in_range(self) -> bool:
        return self.predicted["predicted_low_us"] <= self.step_us <= self.predicted["predicted_high_us"]


def _trace(folder: Path, model: str, actions: list[str]) -> Path:
    return folder / ("+".join([model, *actions]) + SUFFIX)


def _gpu_us(path: Path) -> float | None:
    summary = analyze.load(path).summary if path.exists() else None
    return summary and summary["gpu_busy_us"] / summary["steps"]


def compared(path: Path, is_plan: bool) -> Iterator[Compared]:
    """A plan is predicted from the first trace, and a single action from that of the job before it."""
    folder, model = path.parent, path.stem
    runs = json.loads(path.read_text())["runs"]
    peaks = {tuple(run["actions"]): max(run["peaks"]) for run in runs}
    for run in runs:
        actions = run["actions"]
        tuning = [one for one in actions if one in TUNING]
        base = [] if is_plan or actions == tuning else tuning
        predicted = analyze.load(_trace(folder, model, base)).whatif(apply=actions[len(base) :]).summary.copy()
        # A trace also holds what the compiler keeps of the process's other models.
        predicted["predicted_peak_bytes"] -= predicted["baseline_peak_bytes"] - peaks[tuple(base)]
        # The allocator does not count a replay, and a change of the optimizer alone records no new graph.
        is_replayed = {"compile", "cuda_graphs"} <= set(actions) and actions[-1] == "fused_optimizer"
        gpu_us = _gpu_us(_trace(folder, model, actions))
        yield Compared(
            model, actions[len(base) :], predicted, run["step_us"], None if is_replayed else max(run["peaks"]), gpu_us
        )


def _spread(errors: list[float | None]) -> str:
    known = [error for error in errors if error is not None]
    return f"{statistics.median(map(abs, known)):.0%}, {max(known, key=abs):+.0%}" if known else ""


def print_actions(rows: list[Compared]) -> None:
    by_action = defaultdict(list)
    for row in rows:
        is_tuning = row.actions[0] == TUNING[0]
        in_fp32 = " in fp32" * (row.gpu_us is None and row.actions == ["channels_last"])
        by_action[" + ".join(f"`{one}`" for one in (TUNING if is_tuning else row.actions)) + in_fp32].append(row)
    print("| Action | Models | Step | In the range | GPU time | Peak |\n|---|---:|---:|---:|---:|---:|")
    for action, own in by_action.items():
        step, gpu, peak = (_spread([getattr(row, f"{of}_error") for row in own]) for of in ("step", "gpu", "peak"))
        print(f"| {action} | {len(own)} | {step} | {sum(row.is_in_range for row in own)} | {gpu} | {peak} |")
    inside = sum(row.is_in_range for row in rows)
    print(f"\nAll {len(rows)}: {_spread([row.step_error for row in rows])}; {inside} in their range.\n")


def print_plans(rows: list[Compared]) -> None:
    print("| Model | After | Predicted, ms | Range | Measured | Error | Peak predicted, GiB | Measured |")
    print("|---|---|---:|---:|---:|---:|---:|---:|")
    for row in rows:
        step, low, high = (row.predicted[f"predicted_{key}_us"] / 1000 for key in ("step", "low", "high"))
        measured = f"{row.peak_bytes / GIB:.2f}" if row.peak_bytes else "–"
        peaks = f"{row.predicted['predicted_peak_bytes'] / GIB:.2f} | {measured}"
        if row.actions:
            times = f"{step:.1f} | {low:.0f}–{high:.0f} | {row.step_us / 1000:.1f} | {row.step_error:+.0%}"
            print(f"| | `{row.actions[-1]}` | {times} | {peaks} |")
        else:
            print(f"| {row.model} | nothing | | | {row.step_us / 1000:.1f} | | | {measured} |")
    changed = [row for row in rows if row.actions]
    steps, peaks = (_spread([getattr(row, f"{of}_error") for row in changed]) for of in ("step", "peak"))
    print(f"\nMedian and worst error over {len(changed)} rows: step {steps}; peak {peaks}.")


def print_devices(one: Path, other: Path) -> None:
    errors, unscaled = [], []
    for here, there in ((one, other), (other, one)):
        for path in sorted(here.glob(f"*{SUFFIX}")):
            if (real := _gpu_us(there / path.name)) is not None:
                predicted = analyze.load(path).whatif(device=analyze.load(there / path.name).summary["device"]).summary
                errors.append(predicted["predicted_gpu_us"] / real - 1)
                unscaled.append(predicted["baseline_gpu_us"] / real - 1)
    print(f"GPU time of {len(errors)} predictions: {_spread(errors)}; if taken to stay as it is: {_spread(unscaled)}.")


def main(folder: Path) -> None:
    trials, plans = [], []
    for path in sorted(folder.glob("*.json")):
        runs = [run["actions"] for run in json.loads(path.read_text())["runs"]]
        is_plan = all(actions == runs[-1][: len(actions)] for actions in runs)
        (plans if is_plan else trials).extend(compared(path, is_plan))
    if trials:
        print_actions([row for row in trials if row.actions])
    if plans:
        print_plans(plans)


if __name__ == "__main__":
    folders = list(map(Path, sys.argv[1:]))
    print_devices(*folders) if len(folders) > 1 else main(*folders)
