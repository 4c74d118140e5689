"""SQL over a report's tables, and over nothing else."""

import re

import polars as pl

from analyze.model.errors import AnalyzeError
from analyze.report.model import Report, Table
from analyze.report.schema import Column, TableSchema, no_such, schemas

_QUESTIONS = ("select", "with", "from", "values", "show", "describe", "explain")
_FIRST_WORD = re.compile(r"(?:[\s(]|--[^\n]*\n|/\*.*?\*/)*(\w*)", re.S)
# Polars reads a file in two ways: through a function such as read_csv, and from a quoted path in a table's place.
_READER = re.compile(r"""\b(read_\w+)['"`]?\s*(?:\(|/\*|--)""", re.I)
_QUOTED = re.compile(r"(?='((?:[^']|'')*)')")  # from every quote, since one may stand in a comment
_STAND_IN = "stand-in for a file"
_NO_FILES = "it reads a file, and only the report's tables can be queried."


def sql(report: Report, query: str) -> Table:
    described = {column.name: column for schema in schemas(report.kind).values() for column in schema.columns}
    first_word = next(_FIRST_WORD.finditer(query))[1].lower()
    if first_word not in _QUESTIONS:
        raise _failure("it does not begin with SELECT or WITH, and the tables can only be read.")
    if any(name.lower() not in described for name in _READER.findall(query)):
        raise _failure(_NO_FILES)
    frame = _answer(report, query, first_word)
    nested = [name for name, dtype in frame.schema.items() if dtype.is_nested() or dtype == pl.Binary]
    frame = frame.with_columns(pl.Series(name, [str(value) for value in frame[name].to_list()]) for name in nested)
    frame = frame.with_columns(pl.col(pl.Decimal).cast(pl.Float64))
    columns = tuple(described.get(name, Column(name)) for name in frame.columns)
    return Table(TableSchema("query", "Query", query, columns), lambda: frame)


def _answer(report: Report, query: str, first_word: str) -> pl.DataFrame:
    known = schemas(report.kind)
    used = [name for name in known if first_word == "show" or re.search(rf"(?i)\b{name}\b", query)]
    # A table of the same name comes before a file, so each text that could be a path gets one.
    paths = [text.replace("''", "'") for text in _QUOTED.findall(query) if "." in text]
    tables = dict.fromkeys(paths, pl.DataFrame({_STAND_IN: [0]})) | {name: report.frame(name) for name in used}
    try:
        plan = pl.SQLContext(tables).execute(query, eager=False)
        if paths and _STAND_IN in plan.explain(optimized=False):
            raise _failure(_NO_FILES)
        return plan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, UnicodeError) as error:
        if _STAND_IN in str(error):
            raise _failure(_NO_FILES) from None
        if missing := re.search(r"relation '(.*?)' was not found", str(error)):
            raise _failure(no_such("table", missing[1], known)) from None
        raise _failure(f"{str(error).strip().splitlines()[0].rstrip('.')}.") from None


def _failure(cause: str) -> AnalyzeError:
    return AnalyzeError(f"The query failed: {cause} `analyze tables` lists tables and columns.")
