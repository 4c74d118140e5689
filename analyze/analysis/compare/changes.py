"""The tables of a diff that break a change down by module, op, kernel and so on."""

import polars as pl

from analyze.analysis.common import outer_join, share
from analyze.analysis.compare.noise import half_width_of
from analyze.analysis.compare.sides import steady_launches
from analyze.model.fitted import RUN_TO_RUN
from analyze.model.layout import first_that_holds
from analyze.report.model import Report

_SMALLEST_OF_STEP = 0.001  # a smaller change is of no use to anyone, however steady
_SHAPES_LISTED = 4  # more would not fit a cell
# Keys to match work by, finest first.
_MATCHING = (["module", "op", "class"], ["module", "class"], ["class"])
# Where there are no launches, as with no GPU or in a stored report, each key's time comes from this table.
_TABLES = {
    "module": ("modules", "self_"),  # with the prefix of its columns of time
    "category": ("categories", "self_"),
    "op": ("ops", "self_"),
    "class": ("classes", ""),
    "phase": ("phases", ""),
    "stack": ("layers", ""),
    "part": ("parts", ""),
    "name": ("kernels", ""),
}
_NO_LAUNCHES = pl.DataFrame(
    schema=dict.fromkeys(("module", "op", "class", "part", "name", "kernel", "shapes"), pl.String)
    | {"step": pl.Int64, "launches": pl.Int64, "dur_us": pl.Float64}
)
_MAY_BE_UNKNOWN = ("module", "category", "stack", "phase", "op")  # all work has a class
_HARDLY_NAMED = 0.2  # of the share of time that has a name in the other trace; no change to a model does that
_time = pl.col("dur_us")
# Sums of whole numbers are exact, so they do not depend on the order in which threads add.
_total_ns = (_time * 1000).round().sum()


class Changes:
    def __init__(self, base: Report, new: Report) -> None:
        self._reports = base, new
        self._steps = base.summary["steps"], new.summary["steps"]
        self._on_gpu = bool(base.summary["devices"] and new.summary["devices"])
        self._stacks = dict(zip(_stacks(new), _stacks(base), strict=False))
        self._has_launches = self._on_gpu and not (base.details.is_stored or new.details.is_stored)
        self._launches = [
            steady_launches(report).with_columns(launches=pl.lit(1, pl.Int64)) if self._has_launches else _NO_LAUNCHES
            for report in self._reports
        ]
        if mixed := [report.title for report in self._reports if report.details.sums_hold_other_work]:
            because = f"the sums in {mixed[0]} hold work outside its steps, which only the trace can tell apart"
            self._obstacles = dict.fromkeys(_TABLES, because)
        else:
            self._obstacles = {key: why for key in _MAY_BE_UNKNOWN if (why := self._obstacle(key))}

    def notes(self) -> list[str]:
        """Why some tables are empty."""
        tables: dict[str, list[str]] = {}
        for key, why in self._obstacles.items():
            table, _ = _TABLES[key]
            tables.setdefault(why, []).append(table)
        notes = [f"{_joined(these).capitalize()} are not compared: {why}." for why, these in tables.items()]
        if self._on_gpu and self._obstacles.keys() & {"module", "op"} and "part" not in self._obstacles:
            notes.append("Parts are detected from those too, so work can seem to move between parts.")
        return notes

    def _rows(self, key: str) -> list[pl.DataFrame]:
        if self._has_launches or (key in ("part", "name") and not self._on_gpu):
            return self._launches
        return [_sums(report, key, self._on_gpu) for report in self._reports]

    def _obstacle(self, key: str) -> str | None:
        """Where one trace does not show whose its time is, every row would seem to have come or gone."""
        sides = self._rows(key)
        base, new = (
            rows.select(share(_time.filter(pl.col(key).is_not_null()).sum(), _time.sum())).item() or 0 for rows in sides
        )
        lacks = [base < _HARDLY_NAMED * new, new < _HARDLY_NAMED * base]
        if key in ("module", "category") and not any(lacks) and self._has_launches:
            lacks = [report.details.model_goes_by_class for report in self._reports]
        if lacks[0] != lacks[1]:
            return f"{'the base' if lacks[0] else 'the new trace'} does not show them for most of its time"
        base_names, new_names = (set(rows[key].drop_nulls().unique()) for rows in sides)
        if key in ("module", "category") and base_names and base_names.isdisjoint(new_names):
            return "the traces name them differently"
        return None

    def by(self, *keys: str) -> pl.DataFrame:
        base, new = (rows.clear() if keys[0] in self._obstacles else rows for rows in self._rows(keys[0]))
        if "stack" in keys and self._stacks:
            new = new.with_columns(pl.col("stack").replace(self._stacks))
        if "kernel" in keys and not self._has_launches:  # an earlier release may have shortened the name otherwise
            labels = pl.concat([new.select(keys), base.select(keys)]).unique("name", keep="first")
            base, new = (rows.drop("kernel").join(labels, on="name") for rows in (base, new))
        return self._compare(base, new, list(keys))

    def kernels(self) -> pl.DataFrame:
        return self.by("name", "kernel").with_columns(status=_status(pl.lit("both")))

    def matches(self) -> pl.DataFrame:
        """What finds no partner by module and op is tried by module and class, then by class alone."""
        left = self._comparable()
        matched: list[list[pl.DataFrame]] = [[], []]
        for keys in _MATCHING:
            shared = left[0].select(keys).unique().join(left[1].select(keys).unique(), on=keys, nulls_equal=True)
            blank = [pl.lit(None, pl.String).alias(key) for key in _MATCHING[0] if key not in keys]
            for side, rows in enumerate(left):
                found = rows.join(shared, on=keys, how="semi", nulls_equal=True)
                matched[side].append(found.with_columns(*blank, regrouped=pl.lit(bool(blank))))
                left[side] = rows.join(shared, on=keys, how="anti", nulls_equal=True)
        keys = [*_MATCHING[0], "regrouped"]
        base, new = (
            pl.concat([*found, rest.with_columns(regrouped=False)]) for found, rest in zip(matched, left, strict=True)
        )
        table = self._compare(base, new, keys)
        for prefix, rows in (("base", base), ("new", new)):
            names = rows.group_by(keys).agg(pl.col("kernel").unique().sort().str.join(" | ").alias(f"{prefix}_kernels"))
            table = table.join(names, on=keys, how="left", nulls_equal=True, maintain_order="left")
        same = pl.col("base_kernels") == pl.col("new_kernels")
        kept = first_that_holds((pl.col("regrouped"), "other ops"), (same, "same kernels"), otherwise="other kernels")
        return table.with_columns(status=_status(kept))

    def shapes(self) -> pl.DataFrame:
        keys = ["module", "op"]
        base, new = (
            rows.drop_nulls("shapes")
            .group_by(keys)
            .agg(pl.col("shapes").unique().alias(side), (_total_ns / 1000 / steps).alias(f"{side}_us"))
            for side, rows, steps in zip(("base", "new"), self._comparable(), self._steps, strict=True)
        )
        only = {
            f"{side}_shapes": pl.col(side)
            .list.set_difference(other)
            .list.sort()
            .list.head(_SHAPES_LISTED)
            .list.join(" | ")
            for side, other in (("base", "new"), ("new", "base"))
        }
        table = base.join(new, on=keys, nulls_equal=True).with_columns(
            **only, delta_us=pl.col("new_us") - pl.col("base_us")
        )
        return _by_change(table.filter(pl.col("base_shapes") != pl.col("new_shapes")), keys)

    def _comparable(self) -> list[pl.DataFrame]:
        """Modules are a key only if both traces name them alike."""
        base, new = (
            rows.select("module", "op", "class", "kernel", "shapes", "step", "launches", "dur_us")
            for rows in self._launches
        )
        if "module" in self._obstacles:
            return [rows.with_columns(module=pl.lit(None, pl.String)) for rows in (base, new)]
        return [base, new]

    def _compare(self, base: pl.DataFrame, new: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
        base_steps, new_steps = self._steps
        table = outer_join(keys, _per_step(base, keys, base_steps, "base"), _per_step(new, keys, new_steps, "new"))
        delta = pl.col("new_us") - pl.col("base_us")
        counts = self._steps if self._has_launches else (1, 1)  # sums have no steps to take a spread from
        noise = half_width_of(pl.col("base_variance"), counts[0], pl.col("new_variance"), counts[1])
        smallest = _SMALLEST_OF_STEP * self._reports[0].summary["step_us"]
        table = table.with_columns(pl.exclude(keys).fill_null(0)).with_columns(
            delta_us=delta,
            change=share(delta, pl.col("base_us")),
            noise_us=noise,
            within_noise=delta.abs() <= pl.max_horizontal(noise, RUN_TO_RUN * pl.col("base_us"), smallest),
        )
        return _by_change(table, keys)


def _joined(nouns: list[str]) -> str:
    return " and ".join(", ".join(nouns).rsplit(", ", 1))


def _stacks(report: Report) -> list[str]:
    return report.frame("layers")["stack"].drop_nulls().unique(maintain_order=True).to_list()


def _sums(report: Report, key: str, on_gpu: bool) -> pl.DataFrame:
    table, prefix = _TABLES[key]
    rows, step = report.in_steps(table), pl.lit(0)
    if on_gpu:
        return rows.filter(pl.col("launches") > 0).with_columns(dur_us=f"{prefix}gpu_us", step=step)
    cpu_us = pl.col("self_cpu_us" if key == "class" else f"{prefix}cpu_us")
    return rows.with_columns(dur_us=cpu_us.fill_null(0), step=step, launches=0)


def _per_step(rows: pl.DataFrame, keys: list[str], steps: int, side: str) -> pl.DataFrame:
    """A step in which a row's work does not occur counts as 0."""
    ns = pl.col("ns")
    mean, squares = ns.sum() / 1000 / steps, ((ns / 1000) ** 2).sort().sum()
    variance = (squares - steps * mean**2).clip(0) / max(steps - 1, 1)
    figures = {"us": mean, "launches": pl.col("count").sum() / steps, "variance": variance}
    return (
        rows.group_by(*keys, "step")
        .agg(ns=_total_ns, count=pl.col("launches").sum())
        .group_by(keys)
        .agg(figure.alias(f"{side}_{name}") for name, figure in figures.items())
    )


def _status(in_both: pl.Expr) -> pl.Expr:
    in_one = first_that_holds((pl.col("base_launches") == 0, "new"), (pl.col("new_launches") == 0, "vanished"))
    return in_one.fill_null(in_both)


def _by_change(table: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    table = table.with_columns(pl.col("^.*_us$").round(3))
    return table.sort(-pl.col("delta_us").abs(), *keys, nulls_last=True)
