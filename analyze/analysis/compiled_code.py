"""Where the host's time goes in calls of compiled functions."""

from functools import cached_property

import numpy as np
import polars as pl

from analyze.analysis.scope import Scope, once
from analyze.model.forest import Forest
from analyze.model.indices import Mask, as_index, exists, is_marked, take
from analyze.model.intervals import Intervals


class CompiledCode:
    """A *frame* is a compiled function's call. At a graph break it runs eager code, and then a frame of its own."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._spans = Forest(scope.linked.compiler_spans)
        self._in_scope = self._spans.spans["step"].is_in(scope.slots["step"].implode()).fill_null(False).to_numpy()

    def __bool__(self) -> bool:
        return bool(self._in_scope.any())

    def rows(self, marked: Mask) -> pl.DataFrame:
        return self._spans.spans.filter(marked & self._in_scope)

    def time(self, marked: Mask) -> Intervals:
        return Intervals.of(self.rows(marked))

    def is_kind(self, kind: str) -> Mask:
        found: Mask = (self._spans.spans["compiler_kind"] == kind).to_numpy()
        return found

    @cached_property
    def is_resumed(self) -> Mask:
        """Frames that follow a graph break."""
        return self.is_kind("frame") & is_marked(self.is_kind("frame"), self._spans.parent)

    @cached_property
    def is_whole_call(self) -> Mask:
        return self.is_kind("frame") & ~self.is_resumed

    @cached_property
    def is_broken_call(self) -> Mask:
        return self.is_whole_call & self._holds(self.is_resumed)

    @cached_property
    def is_unbroken_call(self) -> Mask:
        """Only those that mark their generated code, which older releases do not without autograd."""
        return self.is_whole_call & ~self.is_broken_call & self._holds(self.is_kind("graph"))

    @cached_property
    def is_generated_code(self) -> Mask:
        """The innermost of the marks around a graph's run; the others are wrappers."""
        is_graph = self.is_kind("graph")
        return is_graph & ~self._holds(is_graph)

    @cached_property
    def replays(self) -> Mask:
        """Spans in which a CUDA graph is launched."""
        calls = self._scope.linked.calls.filter(pl.col("kind") == "graph_launch")
        around = self._spans.innermost(as_index(calls["thread"]), as_index(calls["start"]))
        found = np.zeros(len(self._spans), dtype=bool)
        found[around[exists(around)]] = True
        return found | self._holds(found)

    @cached_property
    def recompilations(self) -> pl.DataFrame:
        """Spans that compile, or record a graph, though an earlier step had done so."""
        if not self:
            return self._spans.spans.clear()
        compiles = self._repeats("compilation", self.is_kind("frame"))
        return self.rows(compiles | self._repeats("graph_recording", self.replays))

    @cached_property
    def unreplayed_runs(self) -> pl.DataFrame:
        """Runs of generated code that should be graph replays. Before the last step, they may be warm-up."""
        if not self or not (self._scope.linked.wants_graphs or self.replays.any()):
            return self._spans.spans.clear()
        prepares = self.is_kind("compilation") | self.is_kind("graph_recording")
        runs = self.rows(self.is_generated_code & ~(self.replays | prepares | self._holds(prepares)))
        return runs if self._scope.slots["step"][-1] in runs["step"] else runs.clear()

    def _repeats(self, kind: str, first_use: Mask) -> Mask:
        """The outermost spans of this kind, in steps after one in which their product was already in use."""
        steps = as_index(self._spans.spans["step"])
        used_in = steps[first_use & exists(steps)]
        is_outermost = ~exists(take(self._spans.nearest(self.is_kind(kind)), self._spans.parent))
        found: Mask = self.is_kind(kind) & is_outermost & (steps > used_in.min(initial=steps.max(initial=0)))
        return found

    def _holds(self, marked: Mask) -> Mask:
        found: Mask = self._spans.inclusive(marked.astype(np.int64)) > marked
        return found


compiled_code = once(CompiledCode)
