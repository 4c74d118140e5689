"""A table fitted to a terminal's width."""

from rich.cells import cell_len

from analyze.model.words import distinct_ends, shortened
from analyze.render.cells import visible
from analyze.render.excerpts import Excerpt, Heading
from analyze.render.screen import Emphasis, Screen, wrapped

# Widths in characters. A column that would be narrower than this goes into a further grid.
_NARROWEST_TEXT, _NARROWEST_NAME, _NARROWEST_PROSE = 12, 24, 36
_NARROWEST_EVER = 4  # where even two columns do not fit
_EASY_WIDTH = 120  # the eye loses its row in more figures than that; only long names make a grid wider
GUTTER = 2


def show_excerpt(screen: Screen, excerpt: Excerpt) -> None:
    """Numbers are never cut. Names are shortened, and columns that still do not fit go in further grids."""
    screen.say(visible(excerpt.title), "bold")
    needed = needed_widths(excerpt)
    texts = (width for width, heading in zip(needed, excerpt.headings, strict=True) if not heading.is_number)
    room = min(screen.width, _EASY_WIDTH + sum(max(width - _NARROWEST_NAME, 0) for width in texts))
    for columns in _columns_by_grid(excerpt.headings, needed, room):
        widths = _narrowed({index: needed[index] for index in columns}, excerpt.headings, room)
        _show_grid(screen, excerpt, widths)
    if excerpt.left_out or not excerpt.rows:
        screen.say(excerpt.left_out or "No rows.", "dim")


def needed_widths(excerpt: Excerpt) -> list[int]:
    """Each column's width with no cell cut. A heading can wrap between its words."""
    columns = [
        [*heading.text.split(), *(line for row in excerpt.rows for line in row[index].split("\n"))]
        for index, heading in enumerate(excerpt.headings)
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


def _show_grid(screen: Screen, excerpt: Excerpt, widths: dict[int, int]) -> None:
    layout = list(widths.values()), [excerpt.headings[index].is_number for index in widths]
    headings = [wrapped(visible(excerpt.headings[index].text), width) for index, width in widths.items()]
    height = max(map(len, headings))
    at_the_bottom = ["\n" * (height - len(lines)) + "\n".join(lines) for lines in headings]
    underlined: list[Emphasis] = ["underline"] * len(widths)
    screen.row(at_the_bottom, *layout, *underlined)
    columns = []
    for index, width in widths.items():
        cells = [row[index] for row in excerpt.rows]
        is_prose = excerpt.headings[index].is_prose
        columns.append(cells if is_prose else [shortened(cell, width) for cell in distinct_ends(cells, width)])
    for cells_of_row in zip(*columns, strict=True):
        screen.row(list(cells_of_row), *layout)
