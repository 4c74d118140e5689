"""Keeping capture's errors from the job, and telling them from the job's own."""

import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .messages import say


@contextmanager
def contained(cost: str) -> Iterator[None]:
    """An error in here ends the block, and the user is told what that costs."""
    try:
        yield
    except Exception as error:
        report(cost, error)


def report(cost: str, error: Exception) -> None:
    raise_if_the_jobs(error)
    say(f"{cost}: {error if isinstance(error, OSError) else repr(error)}")


def raise_if_the_jobs(error: Exception) -> None:
    """An error from one of the job's signal handlers, which run in the midst of any code, is raised again."""
    handlers = [call_jobs_handler, *map(signal.getsignal, signal.valid_signals())]
    codes = [getattr(handler, "__code__", None) for handler in handlers]
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def call_jobs_handler(handler: Callable[..., object], *arguments: object) -> None:
    handler(*arguments)


def name_of_failure(error: BaseException | None) -> str | None:
    """The type of the error that ends a job; None if it ends well."""
    if isinstance(error, SystemExit):
        if error.code in (None, 0):
            return None
        error = error.__context__ or error  # launchers print the error and then exit
    return None if error is None or isinstance(error, GeneratorExit) else type(error).__name__
