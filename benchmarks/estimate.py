"""Print the estimated step without the profiler, and its range, beside the step that was measured.

The measurement is `capture`'s, or `unprofiled_step_us` in a NAME.truth.json beside the trace. With --hold-out, each
model's traces are estimated with constants that are fitted again without them. A model is the first word of a name.

    python -m benchmarks.estimate sample_traces/*.gz sample_traces/*/*.gz

That gives the manual's rows for the samples. Its other rows are from traces that are not in this repository: twelve
models (transformers, timm, torchvision, PyTorch Geometric and an LSTM) on an H200, eager and compiled, with shapes and
memory events. --hold-out fits four constants; the estimate's form was chosen on all of these.
"""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from analyze.analysis.replay.model import StepModel
from analyze.analysis.scope import Scope
from analyze.analysis.selection import chosen_scope
from analyze.model import fitted
from analyze.model.options import Options
from analyze.run.pipeline import TraceSource

SLOWED = 1.25  # a traced step this many times the measured one is one that the profiler's cost decides
CONSTANTS = ("PROFILER_WITH_OPS", "PROFILER_IN_COMPILED_CODE", "PROFILED_MEMORY_EVENT", "SLOW_LAUNCH_POWER")
NUDGE = 0.05  # of a constant, to see how the errors move with it
USUAL_ERROR = 0.1  # errors beyond this weigh less in the fit, since the host's speed drifts between runs
ROUNDS = 10  # of weighing them again


class Case(NamedTuple):
    path: Path
    scope: Scope  # without the measurement
    measured_ns: float

    @property
    def model(self) -> str:
        return self.path.name.split(".")[0].split("_")[0]

    @property
    def is_slowed(self) -> bool:
        return self.scope.window.length / self.scope.steps > SLOWED * self.measured_ns

    def estimate(self, constants: dict[str, float]) -> tuple[float, float, float]:
        """With the low and the high end of its range."""
        with patch.dict(vars(fitted), constants):
            model = StepModel(self.scope)
            return model.unprofiled_ns, *(end.step_ns for end in model.extremes)


def load(path: Path) -> Case | None:
    linked = TraceSource(path, Options()).scope().linked
    measured_us = linked.header.unprofiled_step_us
    if not measured_us and (truth := path.with_name(path.name.split(".")[0] + ".truth.json")).exists():
        measured_us = json.loads(truth.read_text(encoding="utf-8")).get("unprofiled_step_us")
    if not measured_us:
        return None
    bare = replace(linked, header=replace(linked.header, unprofiled_step_us=None))
    return Case(path, chosen_scope(bare, Options(), []).steady, measured_us * 1000)


def held_out(cases: list[Case]) -> dict[str, dict[str, float]]:
    """For each model, the constants that fit the slowed steps of the others best. Errors are taken to be linear."""
    slowed = [case for case in cases if case.is_slowed]

    def errors(constants: dict[str, float]) -> np.ndarray:
        return np.log([case.estimate(constants)[0] / case.measured_ns for case in slowed])

    now, values = errors({}), np.array([getattr(fitted, name) for name in CONSTANTS])
    nudged = [errors({name: value * (1 + NUDGE)}) for name, value in zip(CONSTANTS, values, strict=True)]
    slopes = (np.array(nudged) - now).T / NUDGE
    found = {}
    for model in {case.model for case in cases}:
        others, moves = np.array([case.model != model for case in slowed]), np.zeros(len(CONSTANTS))
        for _ in range(ROUNDS):
            weights = others / (1 + ((now + slopes @ moves) / USUAL_ERROR) ** 2) ** 0.25
            moves = np.linalg.lstsq(slopes * weights[:, None], -now * weights, rcond=None)[0]
        found[model] = dict(zip(CONSTANTS, values * (1 + moves), strict=True))
    return found


def main(traces: list[Path], hold_out: bool) -> None:
    cases = list(filter(None, map(load, traces)))
    constants = held_out(cases) if hold_out else {}
    print("| Trace | Traced, ms | Estimated, ms | Low, ms | High, ms | Measured, ms | Error |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    results: dict[bool, list[tuple[float, bool]]] = defaultdict(list)
    for case in cases:
        estimate, low, high = case.estimate(constants.get(case.model, {}))
        error = estimate / case.measured_ns - 1
        results[case.is_slowed].append((abs(error), low <= case.measured_ns <= high))
        times = (case.scope.window.length / case.scope.steps, estimate, low, high, case.measured_ns)
        print(f"| {case.path.name} | {' | '.join(f'{time / 1e6:.1f}' for time in times)} | {error:+.0%} |")
    for is_slowed, found in results.items():
        errors, inside = zip(*found, strict=True)
        print(
            f"\n{len(found)} traces {'slowed by over a quarter' if is_slowed else 'slowed less'}: median error "
            f"{statistics.median(errors):.1%}, worst {max(errors):.0%}; {sum(inside)} inside the range."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--hold-out", action="store_true")
    arguments = parser.parse_args()
    main(arguments.traces, arguments.hold_out)
