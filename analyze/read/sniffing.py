"""Detect by its content whether a file holds a trace, so that no output takes its place."""

import re
from pathlib import Path

from analyze.read.source import Source

_START_BYTES = 1 << 20
_JSON_START = re.compile(rb"\s*[{\[]")
# A header can be longer than what is read, and a file can end inside it. The last two are torch's other recordings:
# an execution trace and a memory snapshot.
_TRACE_KEY = re.compile(
    rb'"(traceEvents|ph|schemaVersion|deviceProperties|distributedInfo|kinetoscope|mergedFrom|nodes|device_traces)"\s*:'
)


def holds_trace(path: Path) -> bool:
    """Whole or damaged, whatever its name, compression and encoding. Raises `OSError`."""
    with path.open("rb") as file:
        source = Source(file, _START_BYTES)
        start = next(source.blocks())
    # No report is compressed, so a stream that breaks off is not one.
    return bool(source.damage or (_JSON_START.match(start) and _TRACE_KEY.search(start)))
