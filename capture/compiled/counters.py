"""The header's `compiler` object: what torch.compile has noted of its own troubles in this process."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from ..private import find

# Where Inductor says why it captures no CUDA graph, depending on the release.
SKIP_LOGS = [logging.getLogger(f"torch._inductor.cudagraph_utils.__{name}") for name in ("cudagraphs", "perf_hints")]
_MOST_REASONS = 10
_LONGEST_REASON = 160
_FOLDERS = re.compile(r"(?<![\w.\])])(?:[A-Za-z]:)?(?:[/\\][^\s/\\'\"]+)+[/\\]")
_SKIP_PREFIX = re.compile(r"^skipping cudagraphs (due to )?", re.IGNORECASE)
_COMPILE_ID = re.compile(r"^\d+/\d+: ")


class CudaGraphNotes(logging.Filter):
    """Inductor only counts the graphs that it does not capture; the reasons go to its log."""

    def __init__(self) -> None:
        super().__init__()
        self.asked = False
        self.skips: dict[str, None] = {}

    def note_mode(self) -> None:
        self.asked |= bool(find("_inductor.config.triton.cudagraphs"))

    def filter(self, record: logging.LogRecord) -> bool:
        if record.funcName == "log_cudagraph_skip_and_bump_counter" and len(self.skips) < _MOST_REASONS:
            self.skips[_short(_SKIP_PREFIX.sub("", str(record.msg)))] = None
        return True


def compiler_facts(notes: CudaGraphNotes) -> dict[str, Any]:
    if "torch._dynamo.utils" not in sys.modules:
        return {}
    breaks: Counter[str] = Counter()
    for reason, count in (find("_dynamo.utils.counters") or {}).get("graph_break", {}).items():
        breaks[_short(reason)] += count
    failures = (find("_dynamo.utils.guard_failures") or {}).values()
    facts = {
        "graph_breaks": [list(entry) for entry in breaks.most_common(_MOST_REASONS)],
        "recompilations": _first_few(_COMPILE_ID.sub("", str(failure)) for code in failures for failure in code),
        "cudagraph_skips": list(notes.skips),
        "cudagraphs_asked": notes.asked,
    }
    return {"compiler": facts} if any(facts.values()) else {}


def _first_few(reasons: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(_short, reasons))))[:_MOST_REASONS]


def _short(reason: str) -> str:
    """Its first line, without the source line that a guard quotes and without folders."""
    line = str(reason).strip().partition("\n")[0].partition("  # ")[0]
    return _FOLDERS.sub("", line).strip()[:_LONGEST_REASON].encode(errors="replace").decode()
