"""The `analyze` command. Nothing heavy is imported before a command runs."""

import atexit
import os
import signal
import sys

import click

from analyze.cli.commands import command_line, report
from analyze.cli.streams import complain, stand_in_for_closed_streams
from analyze.cli.tuning import tune_libraries
from analyze.model.errors import AnalyzeError


def _unwind(*_: object) -> None:
    """So that workers stop and partial files go. A second signal ends the process at once."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sys.exit(128 + signal.SIGTERM)


def _skip_teardown(status: int | None) -> None:
    """Freeing every module and table one by one would take a twentieth of a short run."""
    if status is not None:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def main() -> None:
    """The one place where failures become messages and exit statuses. Bugs keep their tracebacks."""
    status: int | None = None  # it stays so after a bug or SIGTERM
    # Python first waits for threads, then runs these from the last to the first: those of the libraries come before.
    atexit.register(lambda: _skip_teardown(status))
    tune_libraries(sys.argv[1:])
    stand_in_for_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")  # a console's code page may lack a character
    try:
        signal.signal(signal.SIGTERM, _unwind)
        # `analyze TRACE` is the report; a first word that names another command runs that.
        command = command_line if len(sys.argv) > 1 and sys.argv[1] in command_line.commands else report
        status = command.main(prog_name="analyze", standalone_mode=False)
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
    sys.exit(status)
