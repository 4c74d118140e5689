"""What the user can ask of a single-trace report."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from analyze.model.errors import AnalyzeError
from analyze.model.vocabulary import ITERATION_KINDS

STANDARD_INPUT = Path("-")  # in place of a trace's path
_LARGEST_FIGURE = 1e30  # far beyond any job, and small enough that products stay finite
_STEPS = re.compile(r"([0-9]{1,9})(?:(-)([0-9]{1,9})?)?")


@dataclass(frozen=True)
class Options:
    steps: str | None = None
    rules: Path | None = None
    layer_pattern: str | None = None
    peak_tflops: float | None = None
    flops_per_step: float | None = None
    params: float | None = None
    tokens_per_step: float | None = None
    step_pattern: str | None = None
    graphs: Path | None = None
    iterations: str | None = None

    def __post_init__(self) -> None:
        for name in ("peak_tflops", "flops_per_step", "params", "tokens_per_step"):
            value = getattr(self, name)
            if value is not None and not 0 < value < _LARGEST_FIGURE:
                raise AnalyzeError(f"--{name.replace('_', '-')} is {value}. Pass a number above 0.")
        self.step_spans()
        self.iteration_choice()
        if self.step_pattern is not None and _compiled("--step-pattern", self.step_pattern).search(""):
            raise AnalyzeError("--step-pattern would match every name. Give the name of the range around one step.")
        if self.layer_pattern is not None and not _compiled("--layer-pattern", self.layer_pattern).groups:
            raise AnalyzeError(r"--layer-pattern needs a group for the layer's index, as in 'block_(\d+)'.")

    def step_spans(self) -> list[tuple[int, float]]:
        """Inclusive spans of step numbers; none if every step is wanted."""
        return number_spans("--steps", self.steps, "step numbers")

    def iteration_choice(self) -> tuple[list[tuple[int, float]], list[str]]:
        """Inclusive spans of iteration numbers, and kinds."""
        mistake = (
            f"--iterations {self.iterations} is not a list of numbers and kinds ({', '.join(ITERATION_KINDS)}). "
            "Write 3-5, decode or decode,100-."
        )
        items = [item.lower() for item in _items(self.iterations)]
        spans = [_span(item, mistake) for item in items if item not in ITERATION_KINDS]
        return spans, [item for item in items if item in ITERATION_KINDS]


def number_spans(flag: str, listed: str | None, noun: str) -> list[tuple[int, float]]:
    mistake = f"{flag} {listed} is not a list of {noun}. Write 3, 3-5, 3- or 1,4-6."
    return [_span(item, mistake) for item in _items(listed)]


def _items(listed: str | None) -> list[str]:
    return [] if listed is None else [item.strip() for item in listed.split(",")]


def _span(item: str, mistake: str) -> tuple[int, float]:
    if not (found := _STEPS.fullmatch(item)):
        raise AnalyzeError(mistake)
    first, dash, last = found.groups()
    return int(first), int(last) if last else math.inf if dash else int(first)


def _compiled(flag: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise AnalyzeError(f"{flag} is not a regular expression: {error}.") from None
