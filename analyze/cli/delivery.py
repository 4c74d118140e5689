"""Check what output is asked for before the work, and deliver it after."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from analyze.cli.streams import complain, emit
from analyze.model.errors import AnalyzeError
from analyze.model.notices import Notice
from analyze.report.schema import Kind, no_such, schemas
from analyze.run import files
from analyze.run.destination import destination

if TYPE_CHECKING:
    from analyze.report.model import Report, Table

_BINARY = ("parquet", "xlsx")


def sources(paths: list[Path], flags: dict[str, Any]) -> list[Path]:
    return [
        found for path in (*paths, *filter(None, [flags["rules"], flags["graphs"]])) for found in files.inputs_at(path)
    ]


def warn(warnings: list[Notice], strict: bool) -> int:
    """The exit status."""
    for warning in warnings:
        complain("warning", f"[{warning.code}] {warning.message}")
    return int(strict and bool(warnings))


class Delivery:
    def __init__(self, kind: Kind, inputs: list[Path], flags: dict[str, Any]) -> None:
        self._flags = flags
        self.table_name: str | None = flags.get("table")
        target = None if flags["output"] == "-" else flags["output"]
        self._to = destination(target, flags["form"], sources(inputs, flags)) if target is not None else None
        self._form = self._to.form if self._to else flags["form"] or "text"
        if self.table_name is not None and self.table_name not in schemas(kind):
            raise AnalyzeError(no_such("table", self.table_name, schemas(kind)))
        if (column := flags.get("sort")) is not None:
            if self.table_name is None:
                raise AnalyzeError("--sort needs a table. Add one, as in --table ops.")
            if column not in (known := [entry.name for entry in schemas(kind)[self.table_name].columns]):
                raise AnalyzeError(no_such("column", column, known))
        if self._form in _BINARY and not self._to and sys.stdout.isatty():
            raise AnalyzeError(f"--format {self._form} is binary. Pass -o FILE, or redirect the output.")

    @property
    def is_text(self) -> bool:
        return self._form in ("text", "md")

    def deliver(self, report: "Report", table: "Table | None" = None) -> int:
        from analyze.render.formats import Style, render, show
        from analyze.report.query import sorted_by
        from analyze.run.save import save

        flags = self._flags
        table = table or (report.table(self.table_name) if self.table_name else None)
        if table and flags.get("sort"):
            table = sorted_by(table, flags["sort"])
        style = Style(flags["top"], flags["decimal_comma"], bool(self._to) if flags["bom"] is None else flags["bom"])
        status = warn(report.warnings, flags["strict"])
        if self._to:
            save(report, table, self._to, style)
            complain("wrote", str(self._to.path))
        elif self._form == "text" and sys.stdout.isatty():
            from rich.console import Console

            from analyze.render.screen import Screen

            console = Console()  # it knows the terminal's size and what it can show
            screen = Screen(*console.size, is_styled=console.color_system is not None, has_colour=not console.no_color)
            click.echo(show(screen, report, table, style._replace(is_brief=not flags.get("everything"))), nl=False)
        else:
            emit(render(report, table, self._form, style))
        return status
