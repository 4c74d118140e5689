"""How the ranks that a script starts tell the command what became of their traces."""

import shutil
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Literal

Event = Literal["joined", "wrote", "missed", "exited"]  # the last is by `--exit`


class Ledger:
    """A folder with an empty file per event. It exists only from when a rank joins until the command ends."""

    def __init__(self, path: str | None) -> None:
        self.path = Path(path or Path(tempfile.gettempdir(), f"capture-{uuid.uuid4().hex}"))

    def add(self, event: Event, rank: int) -> None:
        with suppress(OSError):
            if event == "joined":
                self.path.mkdir(mode=0o700, exist_ok=True)
            (self.path / f"{rank}.{event}").touch()

    def ranks_that(self, event: Event) -> set[int]:
        return {int(file.stem) for file in self.path.glob(f"*.{event}")}

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
