"""Shorten every path in a trace. No later stage sees one whole, so none can put it in a report."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any

import polars as pl
from msgspec import Struct
from msgspec.structs import asdict, replace

from analyze.model.layout import look_up
from analyze.model.named import NamedTrace
from analyze.names.paths import ShortPaths

_ENCODED = ("captures", "inputs")  # base64, and JSON of which reports show only shapes and types
_NAME_IDS = ("name_id", "kernel_name_id")


def without_private_paths(trace: NamedTrace) -> NamedTrace:
    texts: set[str] = set()

    def collect(text: str) -> str:
        texts.add(text)
        return text

    _mapped(trace, collect)
    paths = ShortPaths(texts)
    changed = {text: short for text in texts if (short := paths.shortened(text)) != text}
    return _with_one_id_a_name(_mapped(trace, lambda text: changed.get(text, text))) if changed else trace


def _mapped(value: Any, change: Callable[[str], str]) -> Any:
    """With `change` applied to each text in it that may hold a path, whichever field that is in."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_mapped(item, change) for item in value]
    if isinstance(value, dict):
        return {_mapped(key, change): _mapped(item, change) for key, item in value.items()}
    if isinstance(value, pl.DataFrame) and value.height:
        texts = [_mapped(value[name], change) for name, dtype in value.schema.items() if dtype == pl.String]
        return value.with_columns(texts) if texts else value
    if isinstance(value, pl.Series) and value.dtype == pl.String:
        pairs = ((text, change(text)) for text in value.unique().to_list() if text and ("/" in text or "\\" in text))
        changed = {text: new for text, new in pairs if new != text}
        return value.replace(changed) if changed else value
    if isinstance(value, Struct):
        fields = {name: _mapped(item, change) for name, item in asdict(value).items() if name not in _ENCODED}
        return replace(value, **fields)
    if is_dataclass(value) and not isinstance(value, type):
        return type(value)(**_mapped(vars(value), change))
    return value


def _with_one_id_a_name(trace: NamedTrace) -> NamedTrace:
    """Names that differed only in their folders are now the same."""
    if not trace.names.is_duplicated().any():
        return trace
    first_ids = trace.names.to_frame("name").with_row_index("id").select(pl.col("id").min().over("name")).to_series()
    tables: dict[str, Any] = {
        name: table.with_columns(
            look_up(first_ids, column).cast(table.schema[column]).alias(column)
            for column in _NAME_IDS
            if column in table.columns
        )
        for name, table in asdict(trace).items()
        if isinstance(table, pl.DataFrame)
    }
    return replace(trace, **tables)
