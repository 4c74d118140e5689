"""Which rows the page holds of a table that is too long for it."""

from typing import Literal, NamedTuple

import polars as pl

from analyze.model.words import number, percent
from analyze.render.cells import header
from analyze.report.schema import Column, TableSchema

MOMENTS = ("start_us", "end_us", "launch_us")  # times that say when, and not how long
_ADD_UP = ("self_gpu_us", "gpu_us", "self_cpu_us", "cpu_us", "idle_us")  # no row's time holds another's


class Held(NamedTuple):
    rows: pl.DataFrame
    which: Literal["first", "costliest"] = "first"
    note: str = ""


def held_rows(schema: TableSchema, rows: pl.DataFrame, most: int) -> Held:
    """The first, if a query, `--sort` or the table itself has ranked them. Otherwise the costliest."""
    if rows.height <= most:
        return Held(rows)
    costs = [name for name in rows.columns if _is_cost(rows[name])]
    if schema.name == "query" or not costs or any(map(_is_ranking, rows.select(pl.selectors.numeric()))):
        held = Held(rows.head(most))
    else:
        held = Held(_costliest(rows, costs, most), "costliest")
    shares = " and ".join(
        f"{percent(float(held.rows[name].sum()) / float(rows[name].sum()))} of the {header(Column(name))} time"
        for name in costs
        if name in _ADD_UP and schema.has_totals
    )
    remedy = "--format csv" if schema.name == "query" else f"--table {schema.name} --format csv"
    count = f"{held.which} {number(most)} of {number(rows.height)} rows"
    return held._replace(note=f"The page holds the {count}{shares and f', with {shares}'}; `{remedy}` has all.")


def _is_cost(column: pl.Series) -> bool:
    is_amount = column.dtype.is_numeric() and Column(column.name).unit in ("us", "bytes")
    return is_amount and column.name not in MOMENTS and bool(column.abs().sum())


def _is_ranking(column: pl.Series) -> bool:
    """Largest first, or for changes, largest either way."""
    return column.min() != column.max() and any(
        values.is_sorted(descending=True, nulls_last=True) for values in (column, column.abs())
    )


def _costliest(rows: pl.DataFrame, costs: list[str], most: int) -> pl.DataFrame:
    """By a row's largest share of any cost, so that a stack which is slow on the CPU alone stays too."""
    share = pl.max_horizontal(pl.col(name).abs() / pl.col(name).abs().sum() for name in costs)
    places = rows.select(pl.arg_sort_by(share, descending=True, nulls_last=True, maintain_order=True).head(most))
    return rows[places.to_series()].sort(costs, descending=True, nulls_last=True, maintain_order=True)
