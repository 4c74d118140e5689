"""Make a large trace by repeating a sample's steps."""

import gzip
import json
import re
from pathlib import Path
from typing import Any

SAMPLE = Path(__file__).parent.parent / "sample_traces" / "train.pt.trace.json.gz"
_IDS = ("correlation", "External id", "Sequence number")
_ID_STRIDE = 10**6


def sample() -> dict[str, Any]:
    return json.loads(gzip.decompress(SAMPLE.read_bytes()))


def generate(path: Path, megabytes: float) -> Path:
    header = sample()
    events = [event for event in header.pop("traceEvents") if event.get("cat") not in (None, "Trace")]
    period = round(max(e["ts"] + e.get("dur", 0) for e in events) - min(e["ts"] for e in events)) + 1
    steps = sum(e["cat"] == "user_annotation" and e["name"].startswith("ProfilerStep#") for e in events)
    with path.open("w") as file:
        file.write(json.dumps(header)[:-1] + ', "traceEvents": [\n')
        copy = 0
        while file.tell() < megabytes * 1e6:
            file.write(",\n" * bool(copy) + ",\n".join(json.dumps(_shifted(e, copy, period, steps)) for e in events))
            copy += 1
        file.write("\n]}\n")
    return path


def _shifted(event: dict[str, Any], copy: int, period: int, steps: int) -> dict[str, Any]:
    name = re.sub(r"(?<=^ProfilerStep#)\d+", lambda number: str(int(number[0]) + copy * steps), event["name"])
    shifted = event | {"name": name, "ts": round(event["ts"] + copy * period, 3)}
    if "id" in event:
        shifted["id"] += copy * _ID_STRIDE
    if "args" in event:
        shifted["args"] = {
            key: value + copy * _ID_STRIDE if key in _IDS else value for key, value in event["args"].items()
        }
    return shifted
