"""How cost grows with size."""

from typing import Any

import polars as pl

from analyze.analysis.common import rank_in, share
from analyze.analysis.compare.sides import lacks, per_step, step_activities
from analyze.model.errors import AnalyzeError
from analyze.model.layout import first_that_holds
from analyze.model.words import duration, number
from analyze.report.model import Figure, Report, empty_report, summary_of, tables_of
from analyze.report.query import named_warnings

_LEAST_SHARE = 0.05  # of the step; the growth of less is mostly noise
# Each regime reaches halfway to the next one's exponent: 0, 1 and 2.
_LINEAR_FROM, _QUADRATIC_FROM = 0.5, 1.5
_REGIMES = {
    "launch_bound": "Launch-bound: fixed costs such as launches set the time, so larger sizes are nearly free",
    "linear": "Linear: time grows in step with size",
    "quadratic": "Quadratic: time grows with about the square of size",
}
_size, _exponent = pl.col("size"), pl.col("exponent")


def check_sizes(sizes: list[float], count: int) -> None:
    if len(sizes) != count:
        raise AnalyzeError(f"--sizes has {len(sizes)} values for {count} traces. Give one for each, in the same order.")
    if len(set(sizes)) < count or not all(0 < size < float("inf") for size in sizes):
        raise AnalyzeError(f"The sizes are {', '.join(map(str, sizes))}. Pass --sizes that differ and are above 0.")


def scaling_report(reports: list[Report], sizes: list[float] | None) -> Report:
    if sizes is None:
        if unsized := [report.title for report in reports if report.summary["size"] is None]:
            raise AnalyzeError(f"{unsized[0]}: it has no size in its metadata. Pass --sizes, as in --sizes 128,512.")
        sizes = [report.summary["size"] for report in reports]
    check_sizes(sizes, len(reports))
    basis = "unprofiled" if all(report.summary["unprofiled_step_us"] for report in reports) else "traced"
    if missing := lacks(reports):
        verdict = f"The traces do not compare. {missing}"
        known = {"traces": len(reports), "basis": basis, "verdict": verdict}
        return empty_report("scaling", "Scaling", verdict, known, named_warnings(reports))
    by_size = sorted(zip(map(float, sizes), reports, strict=True), key=lambda pair: pair[0])
    regime = first_that_holds(
        (_exponent < _LINEAR_FROM, "launch_bound"),
        (_exponent < _QUADRATIC_FROM, "linear"),
        (_exponent.is_not_null(), "quadratic"),
    )
    table = (
        pl.DataFrame([_size_row(size, report, basis) for size, report in by_size], infer_schema_length=None)
        .cast({"mfu": pl.Float64, "step_idle_share": pl.Float64, "peak_allocated_bytes": pl.Int64})
        .with_columns(_growth(pl.col("step_us")))
        .with_columns(regime=regime)
    )
    growth = _growth_table(by_size, table)
    last = table.row(-1, named=True)
    fastest = _fastest(growth.filter(_size == last["size"]))
    verdict = _sentence(last, fastest)
    values = {"traces": len(reports), "regime": last["regime"], "exponent": last["exponent"], "basis": basis}
    values |= {"fastest_growing": fastest[0], "fastest_exponent": fastest[1], "verdict": verdict}
    return Report(
        kind="scaling",
        title=f"Scaling from size {number(table['size'][0])} to {number(last['size'])}",
        verdict=verdict,
        headline=[
            Figure(f"Size {number(row['size'])}", duration(row["step_us"]), _growth_in_words(row))
            for row in table.rows(named=True)
        ],
        notes=[
            f"Step times are {basis}; classes and categories are always as traced.",
            "8 times the size costs about 1 time as much when launch-bound, 8 when linear and 64 when quadratic.",
        ],
        summary=summary_of("scaling", values),
        warnings=named_warnings(reports),
        tables=tables_of("scaling", {"sizes": table, "growth": growth}),
    )


def _size_row(size: float, report: Report, basis: str) -> dict[str, Any]:
    summary = report.summary
    return {
        "size": size,
        "trace": report.title,
        "step_us": float(summary["unprofiled_step_us" if basis == "unprofiled" else "step_us"]),
        "gpu_per_step_us": per_step(report, "gpu_time_us"),
        "step_idle_share": summary["step_idle_share"],
        "mfu": summary["mfu"],
        "peak_allocated_bytes": summary["peak_allocated_bytes"],
    }


def _growth(value: pl.Expr) -> list[pl.Expr]:
    size_ratio, ratio = _size / _size.shift(), share(value, value.shift())
    exponent = pl.when(ratio > 0).then(ratio.log() / size_ratio.log())
    return [size_ratio.alias("size_ratio"), ratio.alias("ratio"), exponent.alias("exponent")]


def _growth_table(by_size: list[tuple[float, Report]], table: pl.DataFrame) -> pl.DataFrame:
    rows = [table.select("size", group=pl.lit("step"), name=pl.lit("step"), per_step_us="step_us")]
    for size, report in by_size:
        time = pl.col("self_gpu_us" if report.summary["devices"] else "self_cpu_us") / report.summary["steps"]
        categories = report.in_steps("categories").drop_nulls("category")
        rows += [
            step_activities(report).filter(group="class").rename({"activity": "name"}).with_columns(size=size),
            categories.select(size=pl.lit(size), group=pl.lit("category"), name="category", per_step_us=time),
        ]
    memory = table.drop_nulls("peak_allocated_bytes")
    rows.append(memory.select("size", "peak_allocated_bytes", group=pl.lit("memory"), name=pl.lit("peak memory")))
    value = pl.coalesce("per_step_us", "peak_allocated_bytes")
    group_order = rank_in("group", ("step", "class", "category", "memory"))
    return (
        pl.concat(rows, how="diagonal_relaxed")
        .sort(group_order, -value.max().over("group", "name"), "name", "size")
        .with_columns(column.over("group", "name") for column in _growth(value))
    )


def _fastest(largest: pl.DataFrame) -> tuple[str | None, float | None]:
    time = pl.col("per_step_us")
    rows = largest.filter(pl.col("group").is_in(["class", "category"]), time >= _LEAST_SHARE * time.sum().over("group"))
    rows = rows.drop_nulls("exponent").sort("exponent", descending=True, maintain_order=True)
    return (rows["name"][0], rows["exponent"][0]) if rows.height else (None, None)


def _growth_in_words(row: dict[str, Any]) -> str:
    if row["exponent"] is None:
        return ""
    return "{size_ratio:.3g} times the size costs {ratio:.3g} times as much (exponent {exponent:.2f})".format(**row)


def _sentence(last: dict[str, Any], fastest: tuple[str | None, float | None]) -> str:
    if last["regime"] is None:
        return "Unknown: a step takes no time."
    which = f" The fastest growth is in {fastest[0]} (exponent {fastest[1]:.2f})." if fastest[0] else ""
    return f"{_REGIMES[last['regime']]}. At the largest sizes, {_growth_in_words(last)}.{which}"
