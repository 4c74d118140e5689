"""A capture's recording as it waits in memory, and as it goes into the header."""

import base64
import gzip
import json
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import ref

from torch import nn

from ..files import export_into

# Inductor captures in the middle of a run, whose number is known only when a window sees the graph replayed.
PENDING_RUN = "compiled/pending"
_HOST_EVENTS = {"cpu_op", "user_annotation", "cuda_runtime", "cuda_driver"}
_HEADER_KEYS = ("schemaVersion", "baseTimeNanoseconds")
_DROPPED_ARGS = {"kernel_file", "Ev Idx", "Record function id"}
_ENDS = ("StreamBeginCapture", "StreamEndCapture")


@dataclass(eq=False)
class StoredCapture:
    packed: bytes
    by_inductor: bool
    model: ref[nn.Module] | None  # whose paths its module ranges have

    def as_text(self, model: nn.Module | None, run_number: int | None) -> str | None:
        """None unless it holds the whole capture."""
        trace = json.loads(zlib.decompress(self.packed).decode(errors="replace"), strict=False)
        # The command may have taken another module for the model at the time.
        has_paths = self.model is not None and self.model() is model
        events = []
        for event in trace["traceEvents"]:
            if event.get("ph") != "X" or event.get("cat") not in _HOST_EVENTS:
                continue
            if event["name"] == PENDING_RUN:
                if run_number is None:
                    continue
                event["name"] = f"compiled/{run_number}"
            if has_paths or not event["name"].startswith("module/"):
                events.append(_without_private_args(event))
        if not all(any(end in event["name"] for event in events) for end in _ENDS):
            return None
        kept = {key: trace[key] for key in _HEADER_KEYS if key in trace} | {"traceEvents": events}
        return base64.b64encode(gzip.compress(json.dumps(kept).encode(), compresslevel=6, mtime=0)).decode()


def pack(export: Callable[[str], object]) -> bytes:
    """Quickly, and without parsing: most of an engine's graphs are never replayed in the window."""
    with tempfile.TemporaryDirectory(prefix="capture-") as scratch:
        return zlib.compress(export_into(Path(scratch), export).read_bytes(), level=1)


def _without_private_args(event: dict[str, Any]) -> dict[str, Any]:
    return event | {"args": {key: value for key, value in event.get("args", {}).items() if key not in _DROPPED_ARGS}}
