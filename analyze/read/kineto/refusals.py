"""Say what a JSON file is when it is not a trace that we can read."""

import re
from collections import Counter

from analyze.model.errors import UnreadableError
from analyze.read.foreign import HOW_TO_RECORD, NSIGHT
from analyze.read.kineto.events import LEGACY_GPU

_EARLY_BYTES = 1 << 16  # the keys that identify a format come early
_DEVICE_EVENTS_PER_OP = 0.02  # a device runs something for every few ops; far fewer events are some tool's notes
_BY_CONTENT = (
    (rb'"(CudaEvent|NvtxEvent|TraceProcessEvent)"|"type"\s*:\s*"String"', NSIGHT),
    (
        rb'(?s)"schema".*"nodes"',
        "a PyTorch execution trace, which holds no timings. Pass the profiler trace from the same run.",
    ),
    (rb'"device_traces"|"segments"', "a CUDA memory snapshot. Open it at pytorch.org/memory_viz."),
    (
        rb'(?s)"schema".*"summary"',
        "a report written by analyze. Pass the trace that it was made from, or use `diff` or `history`.",
    ),
    (rb'"(schemaVersion|deviceProperties)"', "a trace that ends before its first event. Copy or record it again."),
)


def without_events(data: bytes, otherwise: str | None = None) -> UnreadableError:
    for pattern, what in _BY_CONTENT:
        if re.search(pattern, data[:_EARLY_BYTES]):
            return UnreadableError(f"it seems to be {what}")
    return UnreadableError(otherwise or f"it has no traceEvents list, so it is not a profiler trace. {HOW_TO_RECORD}")


def refuse_by_categories(unknown: Counter[str], has_host: bool, has_gpu: bool) -> None:
    """Device work that we cannot read must not pass as a CPU-only run."""
    if has_gpu:
        return
    categories = " ".join(unknown).lower()
    if other := re.search(r"mtia|hpu|npu|glow|privateuse", categories):
        raise UnreadableError(
            f"its device work is of a kind ({other[0].upper()}) that we cannot read. Open it at ui.perfetto.dev."
        )
    if "cuda_profiler_range" in categories:
        raise UnreadableError("it holds CUPTI counters in place of kernels. Record again without profiler_metrics.")
    if LEGACY_GPU in unknown:
        raise UnreadableError(
            f"it is from the legacy autograd profiler, which records no real kernels. {HOW_TO_RECORD}"
        )
    if has_host:
        return
    if not unknown:
        raise UnreadableError("it holds no events. Check that the profiler's schedule reached its active steps.")
    if re.search(r"toplevel|devtools|blink|v8|disabled-by-default", categories):
        what = "a browser trace"
    elif set(unknown) == {""}:
        what = "from JAX, TensorFlow or another tool whose events have no category"
    else:
        what = "a Chrome trace from a tool other than PyTorch"
    raise UnreadableError(f"it seems to be {what}. Open it at ui.perfetto.dev. {HOW_TO_RECORD}")


def refuse_unread_device(foreign_events: int, ops: int) -> None:
    """An NPU's exporter gives its work no category. It shows only as rows of its own beside the host's."""
    if ops and foreign_events > _DEVICE_EVENTS_PER_OP * ops:
        raise UnreadableError(
            f"its device work ({foreign_events:,} events beside the host's) is of a kind that we cannot read, such as "
            "an NPU's. Open it at ui.perfetto.dev, or record with ProfilerActivity.CPU alone for the host's side."
        )
