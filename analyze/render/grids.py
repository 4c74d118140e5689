"""A table fitted to a terminal's width. Everything from a trace goes through `Text`, which rich does not parse."""

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from analyze.model.words import shortened
from analyze.render.cells import visible
from analyze.render.excerpts import Excerpt, Heading

# Widths in characters. A column that would be narrower than this goes into a further grid.
_NARROWEST_TEXT, _NARROWEST_NAME, _NARROWEST_PROSE = 12, 24, 36
_NARROWEST_EVER = 4  # where even two columns do not fit
_EASY_WIDTH = 120  # the eye loses its row in more figures than that; only long names make a grid wider
GUTTER = 2


def show_excerpt(console: Console, part: Excerpt) -> None:
    """Numbers are never cut. Names are shortened, and columns that still do not fit go in further grids."""
    console.print(Text(visible(part.title), style="bold"))
    needed = needed_widths(part)
    texts = (width for width, heading in zip(needed, part.headings, strict=True) if not heading.is_number)
    room = min(console.width, _EASY_WIDTH + sum(max(width - _NARROWEST_NAME, 0) for width in texts))
    for columns in _columns_by_grid(part.headings, needed, room):
        widths = _narrowed({index: needed[index] for index in columns}, part.headings, room)
        console.print(_grid(part, widths))
    if part.left_out or not part.rows:
        console.print(Text(part.left_out or "No rows.", style="dim"))


def needed_widths(part: Excerpt) -> list[int]:
    """Each column's width with no cell cut. A heading can wrap between its words."""
    columns = [
        [*heading.text.split(), *(line for row in part.rows for line in row[index].split("\n"))]
        for index, heading in enumerate(part.headings)
    ]
    return [max(map(cell_len, lines), default=1) for lines in columns]


def _columns_by_grid(headings: list[Heading], needed: list[int], room: int) -> list[list[int]]:
    """Every grid starts with the first column, which names the row."""

    def narrowest(index: int) -> int:
        if headings[index].is_number:
            return needed[index]
        if headings[index].is_prose:
            return min(needed[index], _NARROWEST_NAME if headings[index].is_short else _NARROWEST_PROSE)
        return min(needed[index], _NARROWEST_NAME if index == 0 else _NARROWEST_TEXT)

    grids = [[0]]
    for index in range(1, len(headings)):
        if len(grids[-1]) > 1 and total_width([narrowest(shown) for shown in (*grids[-1], index)]) > room:
            grids.append([0])
        grids[-1].append(index)
    return grids


def _narrowed(widths: dict[int, int], headings: list[Heading], room: int) -> dict[int, int]:
    """Takes from the widest text column until the grid fits."""
    widths = {index: width if headings[index].is_number else min(width, room) for index, width in widths.items()}
    texts = [index for index in widths if not headings[index].is_number]
    while texts and total_width(list(widths.values())) > room:
        widest = max(texts, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST_EVER:
            break
        widths[widest] -= 1
    return widths


def total_width(columns: list[int]) -> int:
    return sum(columns) + GUTTER * (len(columns) - 1)


def _grid(part: Excerpt, widths: dict[int, int]) -> Grid:
    grid = Grid(box=None, pad_edge=False, header_style="underline")
    for index, width in widths.items():
        heading = part.headings[index]
        grid.add_column(
            Text(visible(heading.text)),
            justify="right" if heading.is_number else "left",
            width=width,
            overflow="fold" if heading.is_prose else "ellipsis",
        )
    for row in part.rows:
        cells = (
            row[index] if part.headings[index].is_prose else shortened(row[index], widths[index]) for index in widths
        )
        grid.add_row(*map(Text, cells))
    return grid
