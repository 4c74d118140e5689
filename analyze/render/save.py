"""Write a report to its destination."""

from analyze.destination import Destination
from analyze.render.formats import Style, folder_files, render
from analyze.report.model import Report, Table


def save(report: Report, table: Table | None, to: Destination, style: Style) -> None:
    if not to.is_folder:
        to.write([(to.path, render(report, table, to.form, style))])
    elif table:
        to.write([(to.path / f"{table.schema.name}.{to.form}", render(report, table, to.form, style))])
    else:
        from analyze.render import plots

        to.write((to.path / name, content) for name, content in folder_files(report, to.form, style))
        plots.remove_stale(report, to.path)
