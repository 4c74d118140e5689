"""The ranges named `graph/<k>`, and the header's `graph_captures` object, which holds the recording for each."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..compiled.runs import Runs
from ..messages import say
from ..patches import Observation
from ..ranges import in_range
from .stored import StoredCapture


class Replays:
    """Those of one recording."""

    def __init__(self, stored: Mapping[object, StoredCapture], runs: Runs) -> None:
        self._stored = stored
        self._runs = runs
        self._numbers: dict[tuple[StoredCapture, int | None], int] = {}

    def around(self, graph: object) -> Observation | None:
        capture = self._stored.get(graph)
        if capture is None:
            return None
        run_number = self._runs.number_of_replay() if capture.by_inductor else None
        return in_range(f"graph/{self._numbers.setdefault((capture, run_number), len(self._numbers))}")

    def facts(self, model: nn.Module | None) -> dict[str, Any]:
        texts = {str(k): capture.as_text(model, run_number) for (capture, run_number), k in self._numbers.items()}
        whole = {k: text for k, text in texts.items() if text}
        if len(whole) < len(texts):
            say(f"the profiler missed part of {len(texts) - len(whole)} CUDA graph capture(s), which are left out")
        return {"graph_captures": whole} if whole else {}
