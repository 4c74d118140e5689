"""What capture tells the user. It goes to stderr, so that a script's own output stays as it was."""

import sys
from contextlib import suppress
from typing import TextIO

# The command sets it as it starts, since the script may then point `sys.stderr` at its stdout or its log.
stream: TextIO | None = None


def say(message: str) -> None:
    # The job may have closed stderr, or a signal may have interrupted its own write to it.
    with suppress(OSError, RuntimeError, ValueError):
        if file := stream or sys.stderr:
            print(f"capture: {message}\n", end="", file=file, flush=True)  # one write, or ranks mix their lines
