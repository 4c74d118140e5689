"""What capture tells the user. It goes to stderr, so that a script's own output stays as it was."""

import sys


def say(message: str) -> None:
    print(f"capture: {message}", file=sys.stderr, flush=True)
