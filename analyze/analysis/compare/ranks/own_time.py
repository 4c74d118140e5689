"""Where one rank's step goes: by activity, by place in the code, and by kernel."""

import numpy as np
import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, IS_COMPUTE, summable
from analyze.analysis.metrics.exposure import Exposure
from analyze.analysis.metrics.rollups import ancestry
from analyze.analysis.sums.ranges import NamedRanges
from analyze.model.forest import Forest
from analyze.model.indices import Index, as_index, first_of, nullable, total_by
from analyze.model.vocabulary import IDLE_PREFIX, OTHER_STEPS, OUTSIDE_OPS

SLOW_STEP = 0.1  # of the step; a single step that is longer by this much is not just noise
_LEAST_PLACE = 0.001  # of the step; the places that are shown differ by at least twice as much
_MOST_KERNELS = 200  # the longest ones, which have nearly all of the time
_MEANS = ("per_step_ns", "usual_ns")
_time = pl.col("time")


class OwnTime:
    """Its tables have the columns of `_MEANS`. `steps` is the rank's table of that name."""

    def __init__(self, exposure: Exposure, steps: pl.DataFrame) -> None:
        self._scope, self._linked = exposure.scope, exposure.scope.linked
        self._waits = exposure.scope.blocked | exposure.on_host
        self._devices = max(len(exposure.scope.devices), 1)
        self._steps = steps.with_columns(wall=pl.col("end") - pl.col("start"))
        own = pl.col("wall") - pl.col("held_ns")
        is_usual = own <= own.quantile(0.5, "lower") + SLOW_STEP * pl.col("wall")
        self._usual = self._steps.filter(is_usual)["step"]

    def _means(self, events: pl.DataFrame, *keys: str, devices: int = 1) -> pl.DataFrame:
        """The events need `step` and `time`."""
        step, every = pl.col("step"), self._steps["step"]
        means = {
            name: summable(_time.filter(step.is_in(steps.implode())).sum() / (len(steps) * devices))
            for name, steps in zip(_MEANS, (every, self._usual), strict=True)
        }
        return events.group_by(keys).agg(**means)

    def activities(self, idle_pieces: pl.DataFrame) -> pl.DataFrame:
        scope = self._scope
        of_class = {"activity": pl.col("class").cast(pl.String), "group": pl.lit("class")}
        if scope.devices:
            # A piece can begin before the first step that it reaches into.
            slot = as_index(self._steps["end"])[:-1].searchsorted(as_index(idle_pieces["start"]), side="right")
            idle = idle_pieces.select(
                step=self._steps["step"].gather(slot),
                time=pl.col("dur").cast(pl.Float64),
                activity=IDLE_PREFIX + pl.col("cause"),
                group=pl.lit("idle"),
            )
            events = pl.concat([scope.launches.select("step", time=scope.wall_ns, **of_class), idle])
        else:
            events = pl.concat([self._op_time().select("step", "time", **of_class), self._held_time()])
        rows = self._means(events.drop_nulls("activity"), "activity", "group", devices=self._devices)
        name = OTHER_STEPS if scope.devices else OUTSIDE_OPS
        whole = self._steps.select("step", time="wall", activity=pl.lit(name), group=pl.lit("other"))
        rest = self._means(whole, "activity", "group").with_columns(pl.col(mean) - rows[mean].sum() for mean in _MEANS)
        return pl.concat([rows, rest])

    def _op_time(self) -> pl.DataFrame:
        ops = self._linked.ops
        own = self._without_waits(ops)
        inner = total_by(as_index(ops["parent_id"]), own, ops.height)
        return ops.select("step", "class", time=pl.Series(own - inner, dtype=pl.Float64))

    def _held_time(self) -> pl.DataFrame:
        return self._steps.select("step", time="held_ns", activity=pl.lit("communication"), group=pl.lit("class"))

    def _without_waits(self, spans: pl.DataFrame) -> Index:
        starts, ends = as_index(spans["start"]), as_index(spans["end"])
        return ends - starts - self._waits.within(starts, ends)

    def places(self) -> pl.DataFrame:
        sides = {"host": self._host_places(), "gpu": self._gpu_places() if self._scope.devices else {}}
        places = pl.concat(
            table.select(*_MEANS, "place", side=pl.lit(side), kind=pl.lit(kind))
            for side, kinds in sides.items()
            for kind, table in kinds.items()
        )
        least = _LEAST_PLACE * self._scope.window.length / self._scope.steps
        return places.filter(pl.col("per_step_ns") >= least, pl.col("place").ne_missing("")).drop_nulls("place")

    def _host_places(self) -> dict[str, pl.DataFrame]:
        linked = self._linked

        def summed(spans: pl.DataFrame, key: str, name: pl.Expr) -> pl.DataFrame:
            events = spans.select("step", key, time=pl.Series(self._without_waits(spans)))
            return self._means(events, key).with_columns(place=name)

        def named(spans: pl.DataFrame) -> pl.DataFrame:
            keep = pl.col("kind").ne_missing("collective") if "kind" in spans else True
            return summed(spans.filter(NamedRanges(spans).is_outermost, keep), "name_id", linked.name())

        modules = summed(linked.module_calls, "module_id", linked.module())
        places = {"range": named(linked.ranges), "module": self._with_every_layer(modules), "op": named(linked.ops)}
        if linked.has_exact_lines:
            return places | {"line": summed(linked.lines, "line", pl.col("line"))}
        return places | ({"line": named(linked.frames)} if linked.has_stacks else {})

    def _gpu_places(self) -> dict[str, pl.DataFrame]:
        work = self._scope.launches.filter(~IS_COMMUNICATION).with_columns(time="dur")

        def by(key: str) -> pl.DataFrame:
            return self._means(work, key, devices=self._devices)

        in_range = first_of(as_index(work["origin_range_id"]), as_index(work["range_id"]))
        work = work.with_columns(range_id=nullable(in_range))
        return {
            "range": self._around(by("range_id")),
            "module": self._with_every_layer(self._above(by("module_id"))),
            **{key: by(key).rename({key: "place"}) for key in ("line", "op", "kernel")},
        }

    def _around(self, innermost: pl.DataFrame) -> pl.DataFrame:
        """Each range's name, with the time of all that is inside it."""
        ranges = Forest(self._linked.ranges)
        rows = as_index(innermost["range_id"])
        own = {mean: innermost[mean].round().cast(pl.Int64).to_numpy() for mean in _MEANS}
        totals = {mean: ranges.inclusive(total_by(rows, own[mean], len(ranges))).astype(np.float64) for mean in _MEANS}
        table = pl.DataFrame(totals).with_columns(self._linked.ranges.select(place=self._linked.name()))
        return table.filter(NamedRanges(self._linked.ranges).is_outermost).group_by("place").sum()

    def _above(self, innermost: pl.DataFrame) -> pl.DataFrame:
        """Each module, with the time of all that it holds."""
        modules = self._linked.modules
        totals = innermost.join(ancestry(modules), on="module_id").group_by("module").agg(pl.col(_MEANS).sum())
        every = modules.with_row_index("module_id").join(totals, on="module", how="left", maintain_order="left")
        return every.select("module_id", pl.col(_MEANS).fill_null(0), place="module")

    def _with_every_layer(self, modules: pl.DataFrame) -> pl.DataFrame:
        """A loss can be spread over the same module of all layers."""
        generic = self._linked.module("generic_path")
        layers = modules.filter(generic != pl.col("place")).group_by(place=generic).agg(pl.col(_MEANS).sum())
        return pl.concat([modules.select(layers.columns), layers])

    def kernels(self) -> pl.DataFrame:
        work = self._scope.launches.filter(IS_COMPUTE, pl.col("step").is_not_null())
        work = work.select("step", "kernel", "blocks", shapes=self._scope.shapes(), time="dur")
        keys = ("kernel", "shapes", "blocks")
        counts = work.group_by(keys).agg(launches=pl.len() / self._scope.steps)
        kernels = self._means(work, *keys, devices=self._devices).join(counts, on=keys, nulls_equal=True)
        return kernels.sort(-pl.col("per_step_ns"), *keys).head(_MOST_KERNELS)
