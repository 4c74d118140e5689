"""Whether a renderer was handed a whole report or a single table."""

from analyze.report.model import Report
from analyze.report.schema import schemas


def is_whole(report: Report) -> bool:
    """False after `--table`, a query or several traces: there is then nothing to draw."""
    return all(name in report.tables for name in schemas(report.kind) if name != "summary")
