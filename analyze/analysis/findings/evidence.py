"""What a rule can look at, and what it returns."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from analyze.analysis.common import LEAST_SHARE, total
from analyze.analysis.findings.compiled_code import CompiledCode
from analyze.analysis.findings.patterns import expert_loops, forward_kernels
from analyze.analysis.findings.proofs import Proof
from analyze.analysis.metrics.exposure import Exposure, exposure_of
from analyze.analysis.metrics.idle import idle_ns, steady_pieces
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.work import PAUSE_NS, step_work
from analyze.analysis.scope import Scope
from analyze.model import words
from analyze.model.indices import Mask, as_index
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import MATRIX_CLASSES

_LONGEST_NAME = 300  # characters in a sentence; the evidence's table has it whole
IS_PAUSE = (pl.col("cause") == "host") & (pl.col("dur") > PAUSE_NS)


@dataclass(frozen=True)
class Finding:
    title: str
    evidence: str
    fix: str
    proofs: list[Proof]  # where the evidence can be seen, best first
    change: Change | None  # what the fix does to the step; None if there is nothing to fix in the job
    is_upper_bound: bool = False
    least_share: float = LEAST_SHARE  # of the step; a smaller saving is not worth the work
    is_always_listed: bool = False  # it matters for more than the step's time
    recasts: dict[str, str] = field(default_factory=dict)  # precisions that it turns into others


class Evidence:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.usage, self.trains = scope, utilization(scope), scope.workload.trains
        work = step_work(scope)
        self.launches, self.host_time, self.stalls = work.launches, work.host_time, work.stalls
        self.pauses, self.not_launching = work.pauses, work.not_launching
        self.launched_in, self.leading_to = work.launched_in, work.leading_to
        self.unrecorded = Intervals.of(scope.linked.unrecorded)

    @property
    def exposure(self) -> Exposure:
        return exposure_of(self.scope)

    @cached_property
    def exchanges(self) -> pl.DataFrame:
        return self.exposure.chosen

    @cached_property
    def expert_loops(self) -> pl.DataFrame:
        return expert_loops(self.forward_kernels)

    @cached_property
    def expert_work(self) -> pl.DataFrame:
        return self.launches.filter(made_in(Intervals.of(self.expert_loops), self.launches))

    @cached_property
    def forward_kernels(self) -> pl.DataFrame:
        return forward_kernels(self.scope.launches, self.scope.linked.ops)

    @cached_property
    def compiled(self) -> CompiledCode:
        return CompiledCode(self.scope)

    @cached_property
    def is_mostly_compiled(self) -> bool:
        """By matrix time, or by all time in a model that has no matrix work."""
        launches = self.launches.select("class", "is_compiled", "dur")
        matrix = launches.filter(pl.col("class").is_in(MATRIX_CLASSES))
        work = matrix if matrix.height else launches
        return total(work.filter("is_compiled")) > total(work) / 2

    @cached_property
    def recompilations(self) -> pl.DataFrame:
        """Spans that compile, or record a graph, though an earlier step had done so."""
        code = self.compiled
        if not code:
            return self.scope.linked.compiler_spans.clear()
        return code.rows(
            code.repeats("compilation", code.is_kind("frame")) | code.repeats("graph_recording", code.replays)
        )

    @cached_property
    def unreplayed_runs(self) -> pl.DataFrame:
        """Runs of generated code that should be graph replays. Before the last step, they may be warm-up."""
        code = self.compiled
        if not code or not (self.scope.linked.wants_graphs or code.replays.any()):
            return self.scope.linked.compiler_spans.clear()
        runs = code.rows(code.is_generated_code & ~code.replays & ~code.is_preparing)
        return runs if self.scope.slots["step"][-1] in runs["step"] else runs.clear()

    def idle(self, *causes: str) -> pl.DataFrame:
        return steady_pieces(self.scope).drop("start", "end").filter(pl.col("cause").is_in(causes))

    def idle_ns(self, *causes: str) -> int:
        return idle_ns(self.scope, *causes)

    def share(self, device_ns: float) -> float:
        return device_ns / (self.scope.available_ns or 1)

    def per_step(self, device_ns: float) -> str:
        return words.duration(device_ns / self.scope.device_steps / 1000)

    def host_per_step(self, spans: Intervals) -> str:
        return words.duration((spans & self.host_time).length / self.scope.steps / 1000)

    def count(self, rows: pl.DataFrame, noun: str, plural: str | None = None) -> str:
        return words.counted(round(rows.height / self.scope.steps, 1), noun, plural)

    def place(self, rows: pl.DataFrame) -> str | None:
        """Where most of these rows' time goes, as "mostly in OP of MODULE at LINE"."""
        keys = [pl.col("op"), self.scope.linked.module("generic_path").alias("module"), pl.col("line")]
        places = rows.group_by(keys).agg(pl.col("dur").sum()).sort("dur", "op", "module", "line", descending=True)
        if places.is_empty():
            return None
        op, module, line, time = places.row(0)
        names = {"in": op, "of": module, "at": line}
        parts = [f"{word} {words.shortened(name, _LONGEST_NAME)}" for word, name in names.items() if name]
        how_much = "mostly" if time > total(rows) / 2 else "the largest part"
        return " ".join([how_much, *parts]) if parts else None

    def mostly(self, rows: pl.DataFrame) -> str:
        """The place as a clause to append, or nothing."""
        place = self.place(rows)
        return f", {place}" if place else ""


def made_in(spans: Intervals, rows: pl.DataFrame) -> Mask:
    """Rows launched within these stretches of host time, or that are the backward of an op within them."""
    is_backward = rows["phase"].eq_missing("backward").to_numpy()
    return spans.contains(np.where(is_backward, as_index(rows["origin_time"]), as_index(rows["launch_start"])))
