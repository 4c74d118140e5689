"""The arguments of the `capture` command."""

import dataclasses
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from .checkout import checkout_of
from .files import check_folder
from .settings import DEFAULT_START, DEFAULT_STEPS, Settings


@click.command(context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]})
@click.option("--out", envvar="CAPTURE_OUT", default="traces", type=Path, metavar="FOLDER", help="Default: traces.")
@click.option(
    "--start",
    "--start-step",
    type=click.IntRange(1),
    help=f"First traced step, counted from 0. Under torchrun, write --start-step. Default: {DEFAULT_START}.",
)
@click.option("--steps", type=click.IntRange(1), help=f"Steps to trace. Default: {DEFAULT_STEPS}.")
@click.option("--exit/--no-exit", default=None, help="End the script once its trace is written. Default: off.")
@click.option("--ranks", metavar="LIST", help="Ranks to trace: all, or numbers such as 0,8. Default: 0.")
@click.option("--shapes/--no-shapes", default=None, help="Record input shapes, which FLOPs need. Default: on.")
@click.option("--memory/--no-memory", default=None, help="Record every allocation, for the peak. Default: on.")
@click.option("--stacks/--no-stacks", default=None, help="Record Python stacks. Default: off.")
@click.option("--modules/--no-modules", default=None, help="Add module ranges. Default: on.")
@click.option("--graphs/--no-graphs", default=None, help="Record the captures of CUDA graphs. Default: on.")
@click.option("--syncs/--no-syncs", default=None, help="Record what each stream waits for. Default: on.")
@click.option("--lines/--no-lines", default=None, help="Record which line of your code runs. Default: on.")
@click.option("--label", help="A name for the run and its file.")
@click.option("--size", type=float, help="The run's size, for `analyze scaling`.")
@click.option("--tokens-per-step", type=float, help="Tokens that one rank takes in a step.")
@click.option("--samples-per-step", type=float, help="Samples that one rank takes in a step.")
@click.option("--metadata", multiple=True, metavar="KEY=VALUE", help="Your own key in the trace; may be repeated.")
@click.option("-m", "as_module", is_flag=True, help="SCRIPT is a module's name, as with python -m.")
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def main(
    out: Path, metadata: tuple[str, ...], as_module: bool, script: str, args: tuple[str, ...], **options: Any
) -> dict[str, Any]:
    """Run SCRIPT with ARGS, unchanged, and trace a few of its steps.

    A step ends with the optimizer's step or, in a script with no optimizer, with a call of the top module.
    Exits as the script does, or with 1 if the script succeeded and left no trace. With --exit, a long job ends early.

    \b
      capture --out traces --start 3 --steps 4 train.py --lr 0.1
      torchrun --nproc-per-node 8 -m capture --start-step 3 --ranks all train.py
    """
    module = _top_module(script) if as_module else None
    if not (module if as_module else Path(script).exists()):
        raise click.UsageError(f"there is no {'module' if as_module else 'script'} named {script}")
    if any("=" not in pair for pair in metadata):
        raise click.UsageError("--metadata takes KEY=VALUE")
    try:
        settings = Settings.of({**options, "metadata": dict(pair.split("=", 1) for pair in metadata)})
        folder = check_folder(out)
    except ValueError as error:
        raise click.UsageError(str(error)) from error
    if settings.start == 0:
        raise click.UsageError("CAPTURE_START must be 1 or more here: step 0 is how capture finds the model")
    file = str(Path(script, "__main__.py")) if Path(script).is_dir() else script
    settings.checkout = checkout_of(module.origin if module else file)
    orders = {"folder": str(folder), "settings": dataclasses.asdict(settings)}
    return {"script": script, "args": args, "as_module": as_module, "orders": orders}


def parse(name: str, arguments: list[str]) -> dict[str, Any]:
    """What to run. That happens outside click, which would take some of the script's errors for its own."""
    try:
        with main.make_context(name, arguments) as context:
            return dict(main.invoke(context))
    except click.exceptions.Exit as stop:
        sys.exit(stop.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)


def _top_module(name: str) -> ModuleSpec | None:
    top = name.partition(".")[0] or "?"  # finding a submodule would run the package's code unwatched
    return PathFinder.find_spec(top, [str(Path.cwd())]) or find_spec(top)
