"""Writing the explanation of a failure that no profiler saw: into the trace that there is, or as a trace of its own."""

import json
import os
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from ..facts import run_facts
from ..failures import contained
from ..files import shown, trace_path, update_facts, write_trace
from ..job_settings import SettingsWatch
from ..messages import say
from ..models import live, model_holding, optimized, own_optimizers
from ..recording import UNFINISHED_STEP
from ..settings import Settings
from ..sigterm import held_back

_CUDA = 1  # torch's number for the type of device


def add_to_trace(path: Path, explanation: dict[str, Any]) -> None:
    """The trace keeps its own `memory`, which is that of its steps."""
    with held_back(), contained(f"could not add the lack of memory to {path}"):
        update_facts(path, {"out_of_memory": explanation["out_of_memory"]})
        _tell("added to", path, explanation)


def write_alone(
    folder: Path, settings: Settings, ranks: tuple[int | None, int | None], explanation: dict[str, Any]
) -> Path | None:
    """`ranks` are this process's and their number."""
    path = trace_path(folder, settings, ranks[0])
    with held_back(), contained(f"could not write {path}"):
        if settings.model is None:
            settings = replace(settings, model=model_holding(optimized(own_optimizers(live(Optimizer)))))
        job_settings = SettingsWatch()
        job_settings.look()
        facts = run_facts(settings, *ranks) | job_settings.facts() | explanation | {"stopped_by": "OutOfMemoryError"}
        if memory := explanation["memory"]:  # if its first request failed, the job holds nothing on its GPU
            facts["device"] = _properties(memory["gpu"])["name"]
        text = json.dumps(_trace(facts), indent=1)
        write_trace(path, lambda name: Path(name).write_text(text, encoding="utf-8"), lambda _: facts, {})
        _tell("wrote", path, explanation)
        return path
    return None


def _trace(facts: dict[str, Any]) -> dict[str, Any]:
    """What Kineto would have written of the failure alone."""
    failure, gpu = facts["out_of_memory"], (facts["memory"] or {}).get("gpu")
    here = {"pid": os.getpid(), "tid": threading.get_native_id(), "ts": time.time_ns() // 1000}
    sizes = {"Bytes": "requested_bytes", "Total Allocated": "allocated_bytes", "Total Reserved": "reserved_bytes"}
    arguments = {name: failure[key] for name, key in sizes.items() if failure[key] is not None}
    arguments |= {"Device Id": gpu or 0, "Device Type": _CUDA}
    trace: dict[str, Any] = {"schemaVersion": 1, "deviceProperties": [] if gpu is None else [_properties(gpu)]}
    if facts["rank"] is not None:
        backend = {"backend": str(dist.get_backend())} if dist.is_available() and dist.is_initialized() else {}
        trace["distributedInfo"] = {**backend, "rank": facts["rank"], "world_size": facts["world_size"]}
    trace["traceEvents"] = [
        {"ph": "X", "cat": "user_annotation", "name": UNFINISHED_STEP, **here, "dur": 1, "args": {}},
        {"ph": "i", "cat": "cpu_instant_event", "s": "t", "name": "[OutOfMemory]", **here, "args": arguments},
    ]
    return trace


def _properties(gpu: int) -> dict[str, Any]:
    device = torch.cuda.get_device_properties(gpu)
    return {
        "id": gpu,
        "name": device.name,
        "totalGlobalMem": device.total_memory,
        "computeMajor": device.major,
        "computeMinor": device.minor,
        "numSms": device.multi_processor_count,
    }


def _tell(did: str, path: Path, explanation: dict[str, Any]) -> None:
    failure = explanation["out_of_memory"]
    when = " before step 0" if failure["is_setup"] else "" if failure["step"] is None else f" in step {failure['step']}"
    say(f"{did} {shown(path)} (the run ran out of GPU memory{when})\n  read it:     analyze {shown(path)}")
