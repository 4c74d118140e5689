"""What the user can ask `whatif` to change."""

import math
from fnmatch import fnmatchcase
from numbers import Real
from typing import Literal, NamedTuple

from analyze.model.errors import AnalyzeError

Side = Literal["gpu", "host"]
SELECTORS = ("class", "part", "module", "range", "op", "kernel")
# What `--apply` takes, and how each is written.
ACTIONS = {
    **{
        name: name
        for name in ("autocast", "tf32", "fused_optimizer", "sdpa", "channels_last", "compile", "cuda_graphs")
    },
    "batch_factor": "batch_factor=K",
    "micro_batch_factor": "micro_batch_factor=K",
    "checkpointing": "checkpointing[=LAYERS]",
    "no_checkpointing": "no_checkpointing[=LAYERS]",
    **{name: name for name in ("chunked_loss", "pad_dimensions", "remove_syncs", "pinned_memory", "loader_workers")},
    **{name: name for name in ("grouped_gemm", "packing", "group_by_length")},
}
FACTORS = ("batch_factor", "micro_batch_factor")
_LARGEST_FACTOR = 1e6  # far beyond any question, and small enough that times stay exact
_EXAMPLE = "class:gemm=0.5"


class Rescaling(NamedTuple):
    """Multiplies the time of some work."""

    side: Side
    selector: str  # one of `SELECTORS`, or "all"
    glob: str
    factor: float

    @classmethod
    def of(cls, side: Side, what: object, factor: object) -> "Rescaling":
        selector, _, glob = str(what).partition(":")
        if what != "all" and not (selector in SELECTORS and glob):
            kinds = ", ".join(f"{name}:" for name in SELECTORS)
            raise AnalyzeError(f"--{side} cannot select {what!r}. Write all, or one of {kinds} and a name or glob.")
        if not isinstance(factor, Real) or factor < 0 or not factor <= _LARGEST_FACTOR:
            raise AnalyzeError(
                f"--{side} {what} has the factor {factor!r}. Pass 0.5 for half the time, or 2 for twice."
            )
        return cls(side, selector, glob, abs(float(factor)))

    @classmethod
    def parse(cls, side: Side, text: str) -> "Rescaling":
        what, equals, factor = text.rpartition("=")
        number = _number(factor)
        if not equals or math.isnan(number):
            raise AnalyzeError(f"--{side} {text} does not end in a factor. Write WHAT=FACTOR, as in {_EXAMPLE}.")
        return cls.of(side, what, number)

    def selects(self, name: str) -> bool:
        """A name with brackets in it, as kernels and engines' ranges have, also selects itself."""
        return name == self.glob or fnmatchcase(name, self.glob.replace("[", "[[]")) or fnmatchcase(name, self.glob)

    def __str__(self) -> str:
        what = "all" if self.selector == "all" else f"{self.selector}:{self.glob}"
        return f"--{self.side} {what}={self.factor:g}"


class Applied(NamedTuple):
    """Something that a user does to the job, with its amount if it has one."""

    action: str  # one of `ACTIONS`
    amount: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Applied":
        action, equals, amount = (part.strip() for part in text.partition("="))
        if action not in ACTIONS:
            raise AnalyzeError(f"--apply {text}: there is no such action. Use one of: {', '.join(ACTIONS.values())}.")
        if not equals and action not in FACTORS:
            return cls(action)
        number = _number(amount)
        is_count = number.is_integer() and action in ("checkpointing", "no_checkpointing")
        if not (1 / _LARGEST_FACTOR <= number <= _LARGEST_FACTOR and (is_count or action in FACTORS)):
            hint = " K is above 0, as in batch_factor=2, and LAYERS a whole number." * ("=" in ACTIONS[action])
            raise AnalyzeError(f"--apply {text}: write it as {ACTIONS[action]}.{hint}")
        return cls(action, number)

    @property
    def spelling(self) -> str:
        return self.action + ("" if self.amount is None else f"={self.amount:g}")

    def __str__(self) -> str:
        return f"--apply {self.spelling}"


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


class Wishes(NamedTuple):
    fixes: tuple[str, ...] = ()  # findings' codes
    rescalings: tuple[Rescaling, ...] = ()
    device: str | None = None
    actions: tuple[Applied, ...] = ()
