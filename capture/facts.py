"""The `kinetoscope` object in a trace's header. It is a stored format: keys may be added, never changed."""

import math
import os
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

import torch
import torch.distributed as dist

from .devices import main_gpu
from .models import parameter_sizes
from .settings import Settings

FORMAT = 1


def rank_and_world_size() -> tuple[int | None, int | None]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, world_size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else (None, None)


def run_facts(settings: Settings, rank: int | None, world_size: int | None) -> dict[str, Any]:
    gpu = main_gpu()
    if rank is None:  # the window may have been opened before the process group
        rank, world_size = rank_and_world_size()
    sizes = None if settings.model is None else parameter_sizes(settings.model)
    return {
        "format": FORMAT,
        "recorded_at": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        **settings.checkout,
        "torch_version": str(torch.__version__),
        "device": "cpu" if gpu is None else torch.cuda.get_device_name(gpu),
        "rank": rank,
        "world_size": world_size,
        "parameters": None if sizes is None else sum(size for size, _ in sizes),
        "trainable_parameters": None if sizes is None else sum(size for size, trainable in sizes if trainable),
        "tokens_per_step": settings.tokens_per_step,
        "samples_per_step": settings.samples_per_step,
        "size": settings.size,
        "label": settings.label,
        "options": {
            "shapes": bool(settings.shapes),
            "memory": bool(settings.memory),
            "stacks": bool(settings.stacks),
            "modules": bool(settings.modules) and settings.model is not None,
            "graphs": bool(settings.graphs),
            "lines": bool(settings.lines),
        },
        "user": _as_json(settings.metadata),
    }


def _as_json(value: Any, within: tuple[int, ...] = ()) -> Any:
    """The value in types that strict JSON has; whatever has none becomes text."""
    if id(value) in within:
        return "..."
    within = (*within, id(value))
    if isinstance(value, Mapping):
        return {_as_json(str(key)): _as_json(item, within) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_as_json(item, within) for item in value]
    if hasattr(value, "tolist") and not isinstance(value, type):
        return _as_json(value.tolist(), within)
    if value is None or (isinstance(value, int) and abs(value) < 2**63):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    return str(value).encode(errors="replace").decode()  # lone surrogates stop strict parsers
