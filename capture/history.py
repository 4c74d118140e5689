"""What a job compiles and captures before its window, which the window's trace cannot be read without."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from .categories import default_category
from .compiled.counters import compiler_facts
from .compiled.hooks import COST, compiler_hooks, cuda_graph_notes, report_old_torch
from .compiled.runs import Runs
from .failures import contained
from .graphs.captures import Captures
from .graphs.replays import Replays
from .messages import say
from .patches import Patches
from .profiler import observe_rivals
from .ranges import module_ranges, range_names
from .settings import Settings

_GRAPHS_COST = "replayed CUDA graphs have no ops"


class History:
    """Kept from when it is made until `close`. `likely_model` serves while the settings have no model."""

    def __init__(self, settings: Settings, *, likely_model: Callable[[], nn.Module | None] = lambda: None) -> None:
        # Only with a window ahead. The compiler is followed regardless, so that all ranks hit or miss its caches alike.
        self.wants_graphs = True
        self._settings = settings
        self._categorize = settings.modules if callable(settings.modules) else default_category
        self._likely_model = likely_model
        self._runs = Runs()
        self._captures: Captures | None = None
        self.on_rival: Callable[[], None] = lambda: None
        if settings.modules:
            self._named_modules()  # a bad category is refused before the first step
        self._undo = ExitStack()
        self.close = self._undo.close
        self._undo.enter_context(observe_rivals(lambda: self.on_rival()))
        if settings.modules:
            self._undo.enter_context(compiler_hooks.in_use())
        if settings.graphs:
            self._captures = Captures(
                self._runs,
                shapes=settings.shapes,
                module_ranges=self._ranges_for_capture,
                wanted=lambda: self.wants_graphs,
            )
            self._undo.callback(self._captures.close)

    @contextmanager
    def module_ranges(self, model: nn.Module | None) -> Iterator[nn.Module | None]:
        if not self._settings.modules or model is None:
            yield None
            return
        with module_ranges(model, categorize=self._categorize):
            yield model

    @contextmanager
    def marking(self) -> Iterator[None]:
        """Put ranges around the runs of compiled code and the replays of CUDA graphs."""
        self._replays = Replays(self._captures.stored if self._captures else {}, self._runs)
        with self._runs.marking(), Patches(_GRAPHS_COST) as replays:
            if self._captures:
                replays.observe(torch, "cuda.CUDAGraph.replay", self._replays.around)
            yield

    def facts(self) -> dict[str, Any]:
        """The header's keys for what was last marked. The trace is worth having without any of them."""
        facts: dict[str, Any] = {}
        with contained(COST):
            facts |= self._compiled_facts()
        with contained(_GRAPHS_COST):
            facts |= self._replays.facts(self._settings.model)
        with contained("the compiler's own notes are left out"):
            facts |= compiler_facts(cuda_graph_notes)
        return facts

    def _compiled_facts(self) -> dict[str, Any]:
        if not self._settings.modules:
            return {}
        report_old_torch()
        if not compiler_hooks.are_on:
            return {}
        if self._runs.missed_compiling:
            say("code that was compiled before the window was opened has no modules; open it before the first call")
        return self._runs.facts(self._named_modules())

    def _named_modules(self) -> list[tuple[nn.Module, str]]:
        return [] if self._settings.model is None else list(range_names(self._settings.model, self._categorize))

    def _ranges_for_capture(self) -> AbstractContextManager[nn.Module | None]:
        model = self._settings.model
        return self.module_ranges(self._likely_model() if model is None and self._settings.modules else model)
