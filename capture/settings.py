"""A window's settings: from arguments, else from the environment, checked before any step runs."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

from .checkout import Checkout, unknown_checkout
from .messages import say
from .private import find

if TYPE_CHECKING:  # the command checks its settings before the script imports torch
    from torch import nn

    from .categories import Categorize

DEFAULT_START = 10
DEFAULT_STEPS = 3
_SWITCHES = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}

T = TypeVar("T")


class Options(TypedDict, total=False):
    """The keyword arguments that `Window`, `trace` and `sweep` share."""

    model: nn.Module | None
    ranks: int | str | Iterable[int]
    shapes: bool
    memory: bool
    stacks: bool
    modules: bool | Categorize
    graphs: bool
    syncs: bool
    lines: bool
    label: str | None
    size: float | None
    tokens_per_step: float | None
    samples_per_step: float | None
    metadata: Mapping[str, object]


def _environment(name: str, parse: Callable[[str], T], default: T, expected: str) -> T:
    variable = f"CAPTURE_{name.upper()}"
    text = os.environ.get(variable)
    if not text:
        return default
    try:
        return parse(text)
    except (KeyError, ValueError):
        raise ValueError(f"{variable} is {text!r}; set it to {expected}, or unset it") from None


def _switch(name: str, default: bool) -> bool:
    return _environment(name, lambda text: _SWITCHES[text.lower()], default, "1 or 0")


@dataclass(kw_only=True)
class Settings:
    start: int = field(default_factory=lambda: _environment("start", int, DEFAULT_START, "a whole number"))
    steps: int = field(default_factory=lambda: _environment("steps", int, DEFAULT_STEPS, "a whole number"))
    exit: bool = field(default_factory=lambda: _switch("exit", False))
    ranks: int | str | Iterable[int] = field(default_factory=lambda: _environment("ranks", str, "0", "ranks"))
    shapes: bool = field(default_factory=lambda: _switch("shapes", True))
    memory: bool = field(default_factory=lambda: _switch("memory", True))
    stacks: bool = field(default_factory=lambda: _switch("stacks", False))
    modules: bool | Categorize = field(default_factory=lambda: _switch("modules", True))
    graphs: bool = field(default_factory=lambda: _switch("graphs", True))
    syncs: bool = field(default_factory=lambda: _switch("syncs", True))
    lines: bool = field(default_factory=lambda: _switch("lines", True))
    model: nn.Module | None = None
    label: str | None = None
    size: float | None = None
    tokens_per_step: float | None = None
    samples_per_step: float | None = None
    metadata: Mapping[str, object] = field(default_factory=dict)
    checkout: Checkout = field(default_factory=unknown_checkout)  # found by capture, and not an option

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Settings:
        """An argument that is None counts as left out."""
        if unknown := arguments.keys() - {"start", "steps", "exit", *Options.__annotations__}:
            raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(Options.__annotations__)}")
        return cls(**{name: value for name, value in arguments.items() if value is not None})

    def __post_init__(self) -> None:
        require_count("start", self.start, least=0)
        require_count("steps", self.steps, least=1)
        if self.model is not None and not isinstance(self.model, find("nn.Module") or ()):
            raise TypeError(f"model must be a torch.nn.Module, not {type(self.model).__name__}")
        if not isinstance(self.metadata, Mapping):
            raise TypeError(f"metadata must be a dict, not {type(self.metadata).__name__}")
        self.label = None if self.label is None else str(self.label)
        self.size = _positive("size", self.size)
        self.tokens_per_step = _positive("tokens_per_step", self.tokens_per_step)
        self.samples_per_step = _positive("samples_per_step", self.samples_per_step)
        self._chosen_ranks = _parse_ranks(self.ranks)

    def includes(self, rank: int) -> bool:
        return self._chosen_ranks is None or rank in self._chosen_ranks

    def report_absent_ranks(self, world_size: int) -> None:
        if absent := [rank for rank in self._chosen_ranks or () if rank >= world_size]:
            say(f"there is no rank {min(absent)} to trace: this job has {world_size} process(es)")


def require_count(name: str, value: object, *, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of {least} or more, not {value!r}")


def _positive(name: str, value: Any) -> float | None:
    if value is None:
        return None
    number = value.item() if isinstance(value, find("Tensor") or ()) else value
    if not isinstance(number, Real) or not 0 < float(number) < math.inf:
        raise ValueError(f"{name} must be a number above 0, or None if unknown, not {value!r}")
    return int(value) if float(number).is_integer() else float(number)


def _parse_ranks(ranks: int | str | Iterable[int]) -> frozenset[int] | None:
    """The chosen ranks; None stands for all."""
    if ranks == "all":
        return None
    parts = str(ranks).split(",") if isinstance(ranks, str | int) else [str(rank) for rank in ranks]
    if not parts or not all(part.strip().isdecimal() for part in parts):
        raise ValueError(f"ranks must be 'all' or rank numbers such as 0,8, not {ranks!r}")
    return frozenset(map(int, parts))
