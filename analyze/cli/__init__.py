"""The `analyze` command. Nothing heavy is imported before a command runs."""

import gc
import os
import sys

import click

from analyze.cli.commands import command_line
from analyze.cli.streams import complain
from analyze.errors import AnalyzeError


def main() -> None:
    """The one place where failures become messages and exit statuses. Bugs keep their tracebacks."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start a thread per core, and we use none
    gc.set_threshold(100_000)  # imports and big lists make many objects and few cycles
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")  # a console's code page may lack a character
    try:
        status = command_line.main(prog_name="analyze", standalone_mode=False)
        sys.stdout.flush()
    except AnalyzeError as error:
        complain("error", str(error))
        status = 2
    except click.ClickException as error:
        error.show()
        status = 2
    except (click.Abort, KeyboardInterrupt):
        complain("error", "Interrupted.")
        status = 130
    gc.freeze()  # or the exit walks every object once more
    sys.exit(status)
