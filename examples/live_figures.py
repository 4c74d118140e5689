"""What torch itself counts for one step of the sample workloads, with neither capture nor analyze involved.

python examples/live_figures.py sample_traces/live_figures.json
"""

import gc
import json
import sys
from collections.abc import Callable
from pathlib import Path

import moe
import torch
import train
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

import capture

GEMMS = ("aten.mm", "aten.addmm", "aten.bmm", "aten.baddbmm")


def measure(step: Callable[[], object]) -> dict[str, int]:
    for _ in range(5):
        step()
    torch.cuda.reset_peak_memory_stats()
    step()
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.synchronize()
    with profile() as profiler:
        step()
    on_gpu = [
        event.name
        for event in profiler.events()
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
    ]
    with FlopCounterMode(display=False) as counter:
        step()
    return {
        "gpu_events": len(on_gpu),
        "kernels": sum(not name.startswith(("Memcpy", "Memset")) for name in on_gpu),
        "gemm_flops": sum(flops for op, flops in counter.get_flop_counts()["Global"].items() if str(op) in GEMMS),
        "peak_allocated_bytes": peak,
    }


def as_swept(case: capture.Case) -> Callable[[], object]:
    return lambda: (case.model.zero_grad(), case.step())


def main() -> None:
    workloads = {
        "train": lambda: train.make_training()[1],
        "moe_loop": lambda: as_swept(moe.experts_case("moe_loop")),
        "moe_grouped": lambda: as_swept(moe.experts_case("moe_grouped")),
        "padded": lambda: as_swept(moe.padding_case("padded")),
    }
    figures = {}
    for name, make_step in workloads.items():
        gc.collect()
        torch.cuda.empty_cache()
        figures[name] = measure(make_step())
    for name in ("moe_grouped", "padded"):
        del figures[name]["gemm_flops"]  # FlopCounterMode has no formula for grouped GEMMs
    Path(sys.argv[1]).write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
