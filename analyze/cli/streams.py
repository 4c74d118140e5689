"""Standard output for results; standard error for progress, warnings and errors."""

import contextlib
import errno
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from analyze.model.errors import AnalyzeError
from analyze.render.cells import harmless, visible
from analyze.run.files import label

if TYPE_CHECKING:
    from rich.progress import Progress

Item = TypeVar("Item")
_LONG_READ_BYTES = 2 << 20  # a smaller file is read before a progress bar could be seen
_COLOURS = {"error": "red", "warning": "yellow", "gate failed": "red"}


def stand_in_for_closed_streams() -> None:
    """After `>&-`, Python has no such stream. A run with -o needs none, and `emit` refuses the others."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115 (it stays open until the end)


def complain(kind: str, message: str) -> None:
    prefix = f"{kind}:" if os.environ.get("NO_COLOR") else click.style(f"{kind}:", fg=_COLOURS.get(kind), bold=True)
    click.echo(f"{prefix} {visible(message)}", err=True)


def emit(content: bytes) -> None:
    """A reader that leaves early, as `head` does, is no error."""
    if sys.__stdout__ is None:
        raise AnalyzeError("standard output: it is closed. Leave it open, or use -o.")
    if sys.stdout.isatty():
        content = harmless(content.decode(errors="replace")).encode()
    try:
        sys.stdout.flush()
        view = memoryview(content)
        while view:
            view = view[sys.stdout.buffer.write(view) :]
        sys.stdout.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows says EINVAL
            raise AnalyzeError(f"standard output: {error.strerror}. The output is incomplete; use -o.") from None


def _bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    return Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)


@contextlib.contextmanager
def watch_reading(path: Path) -> Iterator[Callable[[int], None] | None]:
    size = path.stat().st_size if os.path.isfile(path) else None  # noqa: PTH113 (never raises)
    if not sys.stderr.isatty() or (size is not None and size < _LONG_READ_BYTES):
        yield None
        return
    with _bar() as bar:
        task = bar.add_task(f"Reading {visible(label(path))}", total=size)
        yield lambda done: bar.update(task, completed=done)


def watch_ranks(ranks: Iterator[Item], count: int) -> Iterable[Item]:
    if not sys.stderr.isatty():
        yield from ranks
        return
    with _bar() as bar:
        yield from bar.track(ranks, total=count, description="Reading ranks")
