"""Tables and columns as schema.toml describes them. Needs no polars, so that listing them is quick."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

import tomli

REPORT_SCHEMA = 1  # of the JSON report
Kind = Literal["trace", "whatif", "diff", "history", "scaling", "ranks"]
Unit = Literal["us", "bytes", "share", "flops", "tflops", "gbps", ""]

_SHARES = (
    *("mfu", "hfu", "mfu_unprofiled", "estimated_mfu", "baseline_mfu", "predicted_mfu"),
    *(
        "kernel_efficiency",
        "profiler_overhead",
        "change",
        "gpu_change",
        "level_change",
        "prediction_change",
        "noise",
        "imbalance",
        "slowdown",
    ),
)
_SUFFIXES: tuple[Unit, ...] = ("us", "bytes", "share", "flops", "tflops", "gbps")


class Column(NamedTuple):
    name: str
    about: str = ""
    header: str = ""  # in place of its name in words

    @property
    def unit(self) -> Unit:
        """A share is a fraction of 1."""
        if self.name in _SHARES:
            return "share"
        return next((unit for unit in _SUFFIXES if self.name.rpartition("_")[2] == unit), "")


class TableSchema(NamedTuple):
    name: str
    title: str
    about: str
    columns: tuple[Column, ...]
    per_event: bool = False
    has_totals: bool = False
    function: str = ""  # for a table of one trace: what computes it, as "module:name" under analyze.analysis

    def column(self, name: str) -> Column:
        return next(column for column in self.columns if column.name == name)


@cache
def schemas(kind: Kind) -> dict[str, TableSchema]:
    document = tomli.loads(Path(__file__).with_name("schema.toml").read_text(encoding="utf-8"))
    found = {}
    for name, entry in document[kind].items():
        headers = entry.pop("headers", {})
        keys = (key for listed in entry["columns"] for key in document["shared"].get(listed, [listed]))
        columns = tuple(Column(key, document["columns"][key], headers.get(key, "")) for key in keys)
        found[name] = TableSchema(name, **entry | {"columns": columns})
    return found


def no_such(what: str, name: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    known = list(known)
    close = get_close_matches(name.lower(), known, 1)
    return f"There is no {what} {name!r}. " + (f"Did you mean {close[0]!r}?" if close else f"Use {', '.join(known)}.")
