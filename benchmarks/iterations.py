"""Show how the time of `analyze` grows with the iterations in a server's trace."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measure import ANALYZE, measure

COUNTS = (500, 2000, 8000)
LAYER = ("rms_norm", "qkv_gemm", "store_kvcache", "paged_attention", "out_gemm", "rms_norm", "up_gemm", "silu", "gemm")
KERNELS = ("embedding", *16 * LAYER, "rms_norm", "logits_gemm", "argmax")
KERNEL_US, SCHEDULING_US = 10, 200


def events(count: int) -> Iterator[dict[str, Any]]:
    """Replayed decodes of changing size. Every tenth pass is a prefill, and every tenth a mixed one."""

    def event(category: str, name: str, start: int, length: int, **args: int) -> dict[str, Any]:
        return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": start, "dur": length, "args": args}

    gpu_us = len(KERNELS) * KERNEL_US
    for index in range(count):
        start = 10**6 + index * (gpu_us + SCHEDULING_US)
        prompts, decoding = int(index % 10 < 2), (index % 61 + 1) * bool(index % 10)
        name = f"execute_context_{prompts}({prompts * (100 + index)})_generation_{decoding}({decoding})"
        yield event("user_annotation", name, start, 20)
        yield event("cuda_runtime", "cudaGraphLaunch", start + 1, 5, correlation=index + 1)
        yield event("cuda_runtime", "cudaEventSynchronize", start + 30, gpu_us - 20)
        for place, kernel in enumerate(KERNELS, 1):
            yield event(
                "kernel", kernel, start + place * KERNEL_US, KERNEL_US, device=0, stream=7, correlation=index + 1
            )


def main() -> None:
    print("| Iterations | Seconds | Milliseconds per iteration | MiB |\n|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        for count in COUNTS:
            path.write_text(json.dumps({"traceEvents": list(events(count))}))
            run = min(measure(*ANALYZE, path, "--no-cache", "--format", "json") for _ in range(3))
            print(f"| {count:,} | {run.seconds:.1f} | {1000 * run.seconds / count:.2f} | {run.mib:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
