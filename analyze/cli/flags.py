"""Options that several commands share."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from analyze.cli.streams import complain, watch_ranks
from analyze.model.options import Options
from analyze.model.typed import typed_number
from analyze.run.destination import FORMATS

if TYPE_CHECKING:
    from analyze.run.several import Workers

Command = TypeVar("Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)  # our own messages say more than click's
_MOST_JOBS = 8  # each holds a whole trace in memory
_ABOUT_JOBS = f"Local processes. Default: cores, up to {_MOST_JOBS}."


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _number(_: click.Context, flag: click.Parameter, text: str | None) -> float | None:
    return None if text is None else typed_number(flag.opts[0], text)


reading = together(
    click.option("--steps", metavar="LIST", help="Only these step numbers: 3, 3-5, 3- or 1,4-6."),
    click.option("--iterations", metavar="LIST", help="Only these, each as a step: 3-5, decode or prefill."),
    click.option("--step-pattern", metavar="REGEX", help="Your own range that each step has once."),
    click.option("--rules", type=PATH, metavar="FILE", help="A TOML file with your own kernel classes and costs."),
    click.option("--layer-pattern", metavar="REGEX", help="Ranges that are layers; its first group is the index."),
    click.option("--graphs", type=PATH, metavar="OTHER", help="A trace or folder that explains replayed graphs."),
    click.option("--no-cache", is_flag=True, help="Neither read nor write the cache."),
    click.option("--strict", is_flag=True, help="Exit 1 if there are warnings."),
)
analysis = together(
    reading,
    click.option("--peak-tflops", callback=_number, metavar="N", help="One GPU's dense peak, for MFU."),
    click.option("--flops-per-step", callback=_number, metavar="N", help="Model FLOPs per step in this trace."),
    click.option("--params", callback=_number, metavar="N", help="Active parameters, such as 7B, to estimate FLOPs."),
    click.option("--tokens-per-step", callback=_number, metavar="N", help="Tokens per step in this trace."),
)
output = together(
    click.option("-o", "--output", metavar="PATH", help="A file, by its suffix; or FOLDER/ for tables and plots."),
    click.option("--format", "form", type=click.Choice(FORMATS, case_sensitive=False), help="Default: text."),
    click.option("--top", type=click.IntRange(min=1), metavar="N", help="Rows per table in text and Markdown."),
    click.option("--decimal-comma", is_flag=True, help="CSV with semicolons and decimal commas."),
    click.option("--bom/--no-bom", default=None, help="Mark CSV as UTF-8 for Excel. Default: in files only."),
)
table = together(
    click.option("--all", "everything", is_flag=True, help="On a terminal, the full report and not the brief one."),
    click.option("--table", metavar="NAME", help="One whole table; `analyze tables` lists them."),
    click.option("--sort", metavar="COLUMN", help="Sort that table, largest first."),
)
totals = click.option(
    "--totals", is_flag=True, help="Tables for people sum the whole trace. Default: they are per step."
)
jobs = click.option("-j", "--jobs", type=click.IntRange(min=1), metavar="N", help=_ABOUT_JOBS)


def workers(count: int | None, scheduler: str | None = None) -> "Workers":
    from analyze.read.processes import cores
    from analyze.run.several import Workers

    return Workers(count or min(cores(), _MOST_JOBS), scheduler, watch_ranks, partial(complain, "warning"))


def options_of(flags: dict[str, Any]) -> Options:
    return Options(**{field.name: flags.get(field.name) for field in fields(Options)})
