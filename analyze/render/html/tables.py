"""The page's tables as text to show and CSV to download: per step, over the whole trace, and as evidence."""

from typing import Any

import polars as pl

from analyze.model.words import percent, sentences
from analyze.render import data
from analyze.render.advice import ShownFinding
from analyze.render.cells import UNKNOWN, cell, header, visible
from analyze.render.excerpts import excerpt, filled_columns, known_figures
from analyze.render.html.row_names import name_columns, naming_columns
from analyze.render.html.trimming import MOMENTS, held_rows
from analyze.report.model import Pointer, Table
from analyze.report.per_step import is_sum
from analyze.report.schema import Column

_MOST_NAMING_COLUMNS = 3  # with more, the deciding columns leave a laptop's screen
_OUR_SENTENCES = ("evidence", "fix", "meaning")
_PATHS = ("module", "parent", "call_stack", "file", "line", "trace")  # neighbours differ at the end


def forms(table: Table) -> list[Table]:
    """What the page's switch chooses between: per step first, then the whole trace."""
    return [table.per_step, table] if table.per_step else [table]


def table_data(table: Table, findings: list[tuple[ShownFinding, Pointer]], most: int) -> dict[str, Any]:
    schema = table.schema
    if schema.name == "summary" and table.frame.height == 1:
        sheets = [_summary_sheet(table)]
    else:
        sheets = [_sheet(table, form, form.frame, most) for form in forms(table)]
    evidence = {
        finding.code: {
            "title": visible(finding.title),
            "forms": [_evidence(table, form, pointer, most) for form in forms(table)],
        }
        for finding, pointer in findings
        if pointer.table == schema.name
    }
    return {"name": schema.name, "about": visible(schema.about), "forms": sheets, "evidence": evidence}


def _evidence(table: Table, form: Table, pointer: Pointer, most: int) -> dict[str, Any]:
    """The finding's rows, with the columns that decide it right after those that name a row."""
    frame = form.frame[pointer.rows_in_steps if form is table.per_step else pointer.rows]
    filled = filled_columns(form, frame)
    deciding = [name for name in pointer.columns if name in filled]
    naming = naming_columns(frame.select(filled))[:_MOST_NAMING_COLUMNS]
    frame = frame.select(list(dict.fromkeys([*naming, *deciding, *frame.columns])))
    partly = f"The finding is about {percent(pointer.launch_share)} of these launches."
    remark = sentences(_together(form, frame.select(deciding)), partly if pointer.launch_share < 1 else None)
    return _sheet(table, form, frame, most) | {"deciding": deciding, "remark": remark}


def _together(form: Table, rows: pl.DataFrame) -> str | None:
    """The sums of those columns that can be added."""
    sums = [
        f"{header(column)} {cell(rows[column.name].sum(), column)}"
        for column in map(Column, rows.columns)
        if column.name == "per_step_us" or (form.schema.has_totals and is_sum(column))
    ]
    return f"Together: {', '.join(sums)}." if sums and rows.height > 1 else None


def _sheet(table: Table, form: Table, rows: pl.DataFrame, most: int) -> dict[str, Any]:
    schema = form.schema
    frame, which, note = held_rows(schema, rows, most)
    is_plain = pl.selectors.numeric() | pl.selectors.boolean()
    # A query can give dates and NaN, which `cell` does not take.
    plain = frame.with_columns((~is_plain).cast(pl.String), pl.selectors.float().fill_nan(None))
    plain = plain.select(filled_columns(form, frame))
    texts = _texts(form, plain)
    names = name_columns(plain, texts)
    columns = [
        {
            "header": visible(header(schema.column(name))),
            "name": visible(name),
            "about": schema.column(name).about,
            "isProse": name in _OUR_SENTENCES,
            "isPath": name in _PATHS,
            "texts": texts[name],
            "values": plain[name].cast(pl.Float64).to_list() if plain[name].dtype.is_numeric() else None,
        }
        for name in dict.fromkeys([*names, *plain.columns])
    ]
    is_marked = pl.col("is_straggler") if frame.schema.get("is_straggler") == pl.Boolean else pl.lit(False)
    return {
        "title": f"{schema.title}, whole trace" if table.per_step and form is table else schema.title,
        "file": f"{schema.name}_per_step" if form is table.per_step else schema.name,
        "note": note,
        "which": which,
        "total": rows.height,
        "held": frame.height,
        "columns": columns,
        "nameColumns": len(names),  # they come first
        "marked": frame.select(is_marked.arg_true()).to_series().to_list(),
        "csv": data.csv_records(frame),
    }


def _texts(form: Table, rows: pl.DataFrame) -> dict[str, list[str]]:
    """By column. Moments are given to the microsecond, since hundreds of events start at "2.77 s"."""
    lines = excerpt(form, rows, rows.columns).rows
    texts = {name: [line[index] for line in lines] for index, name in enumerate(rows.columns)}
    for name in MOMENTS:
        if name in texts and rows.schema[name].is_numeric():
            texts[name] = [UNKNOWN if us is None else f"{us / 1000:,.3f} ms" for us in rows[name]]
    return texts


def _summary_sheet(table: Table) -> dict[str, Any]:
    """The one wide row on its side."""
    known = known_figures(table)
    keys, values = [column.name for column in known], list(map(cell, known.values(), known))
    texts = {"Key": keys, "Value": values, "Meaning": [column.about for column in known]}
    records = [data.csv_records(table.frame.select(key=pl.lit(key), value=key)) for key in keys]
    return {
        "title": table.schema.title,
        "file": table.schema.name,
        "note": "",
        "total": len(keys),
        "held": len(keys),
        "columns": [
            {"header": name, "name": name, "texts": cells, "isProse": name == "Meaning"}
            for name, cells in texts.items()
        ],
        "nameColumns": 1,
        "marked": [],
        "csv": [records[0][0], *(record for _, record in records)],
    }
