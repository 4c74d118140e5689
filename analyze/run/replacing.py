"""Write a file so that it is never seen half done."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

_LONGEST_STEM = 100  # leaves room for the rest within a file system's limit on names
_AS_USUAL, _PRIVATE = 0o666, 0o600  # before the umask


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path`, and its permissions, only once it is whole."""
    temporary = path.with_name(f".{path.name[:_LONGEST_STEM]}.{os.urandom(6).hex()}.tmp")
    exists = path.exists()
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=_PRIVATE if exists else _AS_USUAL)) as file:
            if exists:
                _copy_permissions(path, temporary)
            yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):  # only root may give a file away, and only members choose a group
            os.chown(new, *owner)
    with contextlib.suppress(OSError):  # some mounts have no permissions to set
        shutil.copystat(old, new)  # access lists too
        os.utime(new)
        if new.stat().st_gid != status.st_gid:  # what was granted to one group is not another's
            new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)
