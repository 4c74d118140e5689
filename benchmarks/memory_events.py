"""Show how the time and the memory of `analyze` grow with a trace's memory events."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measure import ANALYZE, measure

COUNTS = (100_000, 1_000_000)
STEPS, LAYERS, OP_US = 2, 50, 10
TEMPORARIES = 4  # that each op allocates and frees, besides its result
SHAPES = 5000
OLDER_BYTES = 1 << 30


def events(count: int) -> Iterator[dict[str, Any]]:
    """Two long training steps. Each forward op saves its result, and its backward node frees that."""
    ops, allocated, now = count // STEPS // (2 * TEMPORARIES + 2), OLDER_BYTES, 10**6

    def span(category: str, name: str, start: float, length: float, **args: object) -> dict[str, Any]:
        return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": start, "dur": length, "args": args}

    def memory(time: float, address: int, change: int) -> dict[str, Any]:
        nonlocal allocated
        allocated += change
        totals = {"Total Allocated": allocated, "Total Reserved": 64 << 30, "Device Type": 1, "Device Id": 0}
        return span("cpu_instant_event", "[memory]", time, 0, Bytes=change, Addr=address, **totals) | {"ph": "i"}

    for step in range(STEPS):
        yield span("user_annotation", f"ProfilerStep#{step}", now, 2 * ops * OP_US)
        for layer in range(LAYERS):
            length = ops // LAYERS * OP_US
            yield span("user_annotation", f"module/layer/layers.{layer}", now + layer * length, length)
        for op in range(ops):
            number, rows = step * ops + op, op % SHAPES + 1
            inputs = {"Input Dims": [[rows, 128]], "Input type": ["float"], "Sequence number": number}
            yield span("cpu_op", "aten::gelu", now + 1, 8, **inputs)
            yield memory(now + 2, op + TEMPORARIES, 512 * rows)
            for scratch in range(TEMPORARIES):
                yield memory(now + 3 + scratch, scratch, 1024 * rows)
                yield memory(now + 3.5 + scratch, scratch, -1024 * rows)
            yield span("cuda_runtime", "cudaLaunchKernel", now + 8, 0.5, correlation=number + 1)
            yield span("kernel", "gelu", now + 9, 5, device=0, stream=7, correlation=number + 1)
            now += OP_US
        for op in reversed(range(ops)):
            yield span("cpu_op", "GeluBackward0", now, 8, **{"Sequence number": step * ops + op, "Fwd thread id": 1})
            yield memory(now + 2, op + TEMPORARIES, -512 * (op % SHAPES + 1))
            now += OP_US


def main() -> None:
    print("| Memory events | Seconds | MiB |\n|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        for count in COUNTS:
            path.write_text(json.dumps({"traceEvents": list(events(count))}))
            run = min(measure(*ANALYZE, path, "--no-cache", "--format", "json") for _ in range(3))
            print(f"| {count:,} | {run.seconds:.1f} | {run.mib:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
