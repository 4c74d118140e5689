"""Compare like iterations. Two recordings of a server hardly ever hold the same mix of them."""

import polars as pl

from analyze.analysis.common import outer_join, ratio, share, summable
from analyze.analysis.serving.figures import NOUNS
from analyze.analysis.serving.tables import KIND_ORDER
from analyze.model.vocabulary import HOST_GAP
from analyze.model.words import duration, percent
from analyze.report.model import Figure, Report

MOSTLY_ALIKE = 0.5  # of the time; with less in like iterations, they hardly stand for the trace
_SIZES_IN_OCTAVE = 8  # prompts within 9% of each other in length count as alike
_SIDES = ("base", "new")
_ALIKE = ["kind", "size"]
_NO_WORK = pl.DataFrame(schema={"iteration": pl.Int64, "part": pl.String, "dur_us": pl.Float64})
_wall, _weight = pl.col("wall_us"), pl.col("base_iterations")
_WEIGHTED_MEANS = (pl.col("base_us", "new_us") * _weight).sum() / _weight.sum()


class LikeIterations:
    """By their mean, so that pauses count, and per token. Each size counts as often as the base has it."""

    def __init__(self, base: Report, new: Report) -> None:
        self._reports = base, new
        before, after = (_with_size(report.frame("iterations")) for report in self._reports)
        self._rows = [before.with_columns(scale=1.0), _at_the_tokens_of(before, after)]
        groups = outer_join(_ALIKE, *(_by_size(rows, side) for rows, side in zip(self._rows, _SIDES, strict=True)))
        self._groups = groups.sort(KIND_ORDER, "size", nulls_last=True).with_columns(
            pl.col("base_iterations", "new_iterations").fill_null(0),
            **{name: pl.coalesce(f"base_{name}", f"new_{name}") for name in ("requests", "tokens")},
        )
        self._shared = self._groups.drop_nulls(["base_us", "new_us"])

    def __bool__(self) -> bool:
        return self._shared.height > 0

    @property
    def is_same_mix(self) -> bool:
        """In a step."""
        base_steps, new_steps = (report.summary["steps"] for report in self._reports)
        return bool((self._groups["base_iterations"] * new_steps == self._groups["new_iterations"] * base_steps).all())

    @property
    def covered_share(self) -> float:
        """Of the time of the side that has less of it in like iterations."""
        covered = (float(self._like(rows)["wall_us"].sum()) / float(rows["wall_us"].sum() or 1) for rows in self._rows)
        return min(covered)

    def times_us(self) -> tuple[float, float]:
        """The mean like iteration, before and after."""
        before, after = self._shared.select(_WEIGHTED_MEANS).row(0)
        return before, after

    def headline(self) -> list[Figure]:
        kinds = self._shared.group_by("kind").agg(_WEIGHTED_MEANS, pl.col("base_iterations", "new_iterations").sum())
        return [
            Figure(
                NOUNS[kind].capitalize(),
                f"{duration(before)} → {duration(after)}",
                f"{percent(change, signed=True)}; alike: {base_count:,} and {new_count:,}",
            )
            for kind, before, after, base_count, new_count, _, change in _with_change(kinds).sort(KIND_ORDER).rows()
        ]

    def samples(self) -> tuple[list[float], list[float]]:
        """Iterations that have others of their size, as multiples of the base's mean."""
        scatter = [
            self._like(rows).select(share(_wall, _wall.mean().over(_ALIKE)).filter(pl.len().over(_ALIKE) > 1))
            for rows in self._rows
        ]
        base, new = (side.to_series().drop_nulls().to_list() for side in scatter)
        before, after = self.times_us()
        return base, [(ratio(after, before) or 1) * one for one in new]

    def table(self) -> pl.DataFrame:
        return _with_change(self._groups)

    def parts(self) -> pl.DataFrame:
        """With `weighted_us`: what each adds to the change of the mean like iteration."""
        sides = [self._parts_of(*both) for both in zip(self._reports, self._rows, _SIDES, strict=True)]
        counts = self._shared.group_by("kind").agg(count=pl.col("base_iterations").sum())
        counts = counts.with_columns(kind_share=share("count", pl.col("count").sum()))
        if any(report.details.is_stored for report in self._reports):
            counts = counts.join(self._kinds_of_one_mix(), on="kind", how="semi", nulls_equal=True)
        table = outer_join(["kind", "part"], *sides).join(counts, on="kind", nulls_equal=True)
        table = _with_change(table.with_columns((pl.col("base_us", "new_us").fill_null(0) / pl.col("count")).round(3)))
        table = table.with_columns(weighted_us=pl.col("delta_us") * pl.col("kind_share"))
        return table.sort(-pl.col("weighted_us").abs(), "kind", "part")

    def _kinds_of_one_mix(self) -> pl.DataFrame:
        """A stored report has parts only as a mean over all sizes, which compares if both have those equally often."""
        base, new = pl.col("base_iterations"), pl.col("new_iterations")
        return self._groups.filter((base * new.sum() == new * base.sum()).all().over("kind"))

    def _like(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.join(self._shared, on=_ALIKE, how="semi", nulls_equal=True)

    def _parts_of(self, report: Report, rows: pl.DataFrame, side: str) -> pl.DataFrame:
        weights = self._shared.select(*_ALIKE, weight=pl.col("base_iterations") / pl.col(f"{side}_iterations"))
        rows = rows.join(weights, on=_ALIKE, nulls_equal=True).with_columns(pl.col("weight") * pl.col("scale"))
        work = _work_of(report) if rows.height else _NO_WORK
        gaps = rows.select("iteration", part=pl.lit(HOST_GAP), dur_us=pl.col("host_gap_us").cast(pl.Float64))
        timed = pl.concat([work, gaps]).join(rows.select("iteration", "kind", "weight"), on="iteration")
        total_us = summable(pl.col("dur_us") * 1000 * pl.col("weight")).sum() / 1000
        return timed.group_by("kind", "part").agg(total_us.alias(f"{side}_us"))


def _work_of(report: Report) -> pl.DataFrame:
    if not report.details.is_stored:
        return report.frame("launches").select("iteration", "part", "dur_us")
    each = report.frame("iterations").join(report.frame("iteration_parts"), on="kind", nulls_equal=True)
    return each.select("iteration", "part", dur_us="per_iteration_us")


def _with_size(iterations: pl.DataFrame) -> pl.DataFrame:
    """A decode's size is its batch, and any other iteration's its tokens."""
    by_tokens = (pl.col("tokens").clip(1).log(2) * _SIZES_IN_OCTAVE).round().cast(pl.Int64)
    return iterations.with_columns(size=pl.when(pl.col("kind") == "decode").then("requests").otherwise(by_tokens))


def _at_the_tokens_of(base: pl.DataFrame, new: pl.DataFrame) -> pl.DataFrame:
    """Adds `scale`, for times. A decode gives each request a token, however many it checks."""
    tokens = pl.col("tokens").mean()
    wanted = base.filter(pl.col("kind").ne_missing("decode")).group_by(_ALIKE).agg(wanted=tokens)
    scale = share("wanted", tokens.over(_ALIKE)).fill_null(1.0)
    new = new.join(wanted, on=_ALIKE, how="left", nulls_equal=True, maintain_order="left")
    return new.with_columns(scale=scale).drop("wanted")


def _by_size(rows: pl.DataFrame, side: str) -> pl.DataFrame:
    sums = (
        pl.col("requests", "tokens", "context_length").median(),
        (summable(_wall * 1000 * pl.col("scale")).mean() / 1000).round(3).alias("us"),
        pl.len().alias("iterations"),
    )
    grouped = rows.group_by(_ALIKE).agg(sums)
    return grouped.rename({name: f"{side}_{name}" for name in grouped.columns if name not in _ALIKE})


def _with_change(table: pl.DataFrame) -> pl.DataFrame:
    delta = (pl.col("new_us") - pl.col("base_us")).round(3)
    return table.with_columns(delta_us=delta, change=share(delta, pl.col("base_us")))
