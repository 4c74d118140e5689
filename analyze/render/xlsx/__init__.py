"""The report as an Excel workbook."""

from io import BytesIO

from analyze.render.charts import featured_charts
from analyze.render.excerpts import is_empty
from analyze.render.xlsx.book import Book
from analyze.render.xlsx.front import write_definitions, write_summary
from analyze.render.xlsx.memory import MEMORY_CHARTS, write_memory
from analyze.render.xlsx.native_charts import ChartData, write_charts
from analyze.render.xlsx.tables import write_table
from analyze.report.model import Report

MOST_EVENT_ROWS = 20_000  # beyond this, a per-event table makes the workbook slow to write and to open
_MOST_CELLS_IN_MEMORY = 2_000_000  # beyond this, rows are streamed: slower, but in flat memory


def workbook(report: Report) -> bytes:
    whole, file = report.is_whole, BytesIO()
    tables = [table for table in report.tables.values() if not (whole and is_empty(table))]
    book = Book(file, streams=not whole and sum(t.frame.height * t.frame.width for t in tables) > _MOST_CELLS_IN_MEMORY)
    # A whole report opens on its summary; a single table opens on itself.
    front = book.sheet("Summary") if whole else None
    drawn = featured_charts(report)
    of_memory = [drawn.pop(name) for name in MEMORY_CHARTS if name in drawn]
    gallery = book.sheet("Charts") if drawn else None
    memory = book.sheet("Memory") if of_memory else None
    sheets = {}
    for table in tables:
        is_left_out = whole and table.schema.per_event and table.frame.height > MOST_EVENT_ROWS
        sheets[table] = [] if is_left_out else write_table(book, table)
    if gallery or memory:
        data = ChartData(book)
        if gallery:
            write_charts(data, gallery, list(drawn.values()))
        if memory:
            write_memory(data, memory, report, of_memory)
    write_summary(book, front or book.sheet("About"), report, sheets)
    write_definitions(book, {table: names[0] for table, names in sheets.items() if names})
    book.native.close()
    return file.getvalue()
