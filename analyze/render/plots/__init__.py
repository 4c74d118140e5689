"""Charts as matplotlib figures and PNG files. Matplotlib is imported only once one is drawn."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from analyze.model.errors import AnalyzeError
from analyze.render.charts import CHARTS, charts
from analyze.render.charts.model import Chart
from analyze.report.model import Report
from analyze.report.schema import no_such

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SIGNATURE = "Kinetoscope"  # in each PNG's Software field


def names(report: Report) -> list[str]:
    """The plots that this report has data for."""
    return list(charts(report))


def figure(report: Report, name: str) -> "Figure":
    builders = CHARTS[report.kind]
    if name not in builders:
        raise AnalyzeError(no_such("plot", name, names(report) or builders))
    if not report.is_whole or (chart := builders[name](report)) is None:
        others = f"Use {', '.join(known)}." if (known := names(report)) else "It has none for any other plot either."
        raise AnalyzeError(f"{report.title}: it has no data for the plot {name!r}. {others}")
    from analyze.render.plots.draw import drawn

    return drawn(chart)


def png(chart: Chart) -> bytes:
    from analyze.render.plots.draw import drawn

    return drawn(chart).png()


def remove_if_ours(path: Path) -> None:
    """A plot of an earlier trace would pass for one of this trace. Pictures that we did not draw stay."""
    with contextlib.suppress(OSError):
        if path.is_file() and f"Software\0{SIGNATURE}".encode() in path.read_bytes():
            path.unlink()
