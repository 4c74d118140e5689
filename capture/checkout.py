"""The git commit that a job started from. Nothing else about the repository is kept."""

import functools
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypedDict

from .failures import raise_if_the_jobs
from .lines.project import is_library

# For each question. Git answers in milliseconds, unless the checkout is on a slow network drive.
_TIME_LIMIT_S = 2.0
# Git's hooks set these, and they would name another repository than the folder's.
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class Checkout(TypedDict):
    """None stands for unknown."""

    commit: str | None
    is_dirty: bool | None


def unknown_checkout() -> Checkout:
    return {"commit": None, "is_dirty": None}


def checkout_of(script: str | None, *, started_at: float | None = None) -> Checkout:
    """That which holds the script, or else the working folder. `started_at` is for a job that is already running."""
    folders = [Path()]
    # An installed launcher may lie in the checkout of pyenv or Homebrew.
    if script and not is_library(Path(script), "__main__"):
        folders.insert(0, Path(script).resolve().parent)
    for folder in folders:
        if head := _git(folder, "rev-parse", "--verify", "HEAD"):
            earlier = started_at and _git(folder, "rev-parse", "--verify", f"HEAD@{{{int(started_at)}}}")
            if earlier and earlier != head:  # the reflog knows the commit of that time, but not the files
                return {"commit": earlier, "is_dirty": None}
            changes = _git(folder, "status", "--porcelain", "--untracked-files=no", "--no-renames")
            return {"commit": head, "is_dirty": None if changes is None else bool(changes)}
    return unknown_checkout()


@functools.cache
def checkout_of_running_job(started_at: float) -> Checkout:
    """Git is asked once, however many windows the job opens."""
    with _children_unnoticed():
        return checkout_of(getattr(sys.modules.get("__main__"), "__file__", None), started_at=started_at)


def _git(folder: Path, *arguments: str) -> str | None:
    """Its answer, or None if it gives none. It takes no lock, writes no index and starts no daemon."""
    try:
        done = subprocess.run(
            ["git", "--no-optional-locks", "-c", "core.fsmonitor=", *arguments],
            cwd=folder,
            env={name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIME_LIMIT_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise_if_the_jobs(error)
        return None
    return done.stdout.decode(errors="replace").strip()


@contextmanager
def _children_unnoticed() -> Iterator[None]:
    """The job's handler of SIGCHLD would take git for a worker that has died. It hears only of its own children.

    Raises ValueError if there is such a handler and this is not the main thread, which alone can set it aside.
    """
    handler = signal.getsignal(signal.SIGCHLD) if sys.platform == "linux" else None
    if handler in (None, signal.SIG_DFL):
        yield
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, handler)
        with suppress(ChildProcessError):
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                signal.raise_signal(signal.SIGCHLD)
