"""The job's settings as they are in the traced steps: torch's switches, the frameworks and the loaders."""

import os
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch

from .patches import Observation, Patches
from .private import find

# By the start of a module's name. Lightning's Fabric is not among them, as it leaves the loop to the user.
_FRAMEWORKS = {
    "transformers.trainer": "trainer",
    "lightning.pytorch.": "lightning",
    "pytorch_lightning.": "lightning",
    "deepspeed.runtime.": "deepspeed",
    "accelerate.accelerator": "accelerate",
    "accelerate.optimizer": "accelerate",
}
_FRAMEWORK_MODULES = tuple(_FRAMEWORKS)
_LOADER_KEYS = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "batch_size")


class SettingsWatch:
    """Looks when told to, at each backward pass, and when anomaly mode is set. A switch is on if it ever was."""

    def __init__(self) -> None:
        self._readers = _switch_readers()
        self._switches: dict[str, bool | None] = dict.fromkeys(self._readers)
        self._depths: dict[str, int] = {}  # of each framework's outermost frame
        self._batches: Counter[tuple[object, ...]] = Counter()

    def watching(self) -> Patches:
        patches = Patches("the job's settings may be incomplete")
        backward = "_engine_run_backward" if find("autograd._engine_run_backward") else "backward"
        patches.observe(torch.autograd, backward, self.look)
        patches.observe(torch.autograd, "detect_anomaly.__enter__", self._look_afterwards)
        patches.observe(torch.autograd, "set_detect_anomaly.__init__", self._look_afterwards)
        patches.observe("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", self._count_batch)
        return patches

    def look(self) -> None:
        for name, read in self._readers.items():
            try:
                self._switches[name] = self._switches[name] or bool(read())
            except (RuntimeError, TypeError):  # torch refuses to say, or has no such getter
                continue
        for depth, module in enumerate(reversed(_modules_on_stack())):
            if framework := framework_of(module):
                self._depths[framework] = min(depth, self._depths.get(framework, depth))

    def facts(self) -> dict[str, Any]:
        blocking = (os.environ.get(f"{runtime}_LAUNCH_BLOCKING") == "1" for runtime in ("CUDA", "HIP"))
        settings = {
            **self._switches,
            "launch_blocking": any(blocking),
            "cpu_cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
            "frameworks": sorted(self._depths, key=self._depths.__getitem__),
            "loaders": [dict(zip(_LOADER_KEYS, loader, strict=True)) for loader, _ in self._batches.most_common()],
        }
        return {"settings": settings}

    def _look_afterwards(self) -> Observation:
        yield
        self.look()

    def _count_batch(self, iterator: object) -> Observation:
        """An iterator does not keep its loader, and may be older than the window."""
        yield
        values = [getattr(iterator, f"_{key}", None) for key in _LOADER_KEYS[:-1]]
        values.append(getattr(getattr(iterator, "_index_sampler", None), "batch_size", None))
        self._batches[tuple(value if isinstance(value, int) else None for value in values)] += 1


def framework_of(module: str) -> str | None:
    """By the name of a Python module."""
    if not module.startswith(_FRAMEWORK_MODULES):
        return None
    return next(name for start, name in _FRAMEWORKS.items() if module.startswith(start))


def _switch_readers() -> dict[str, Callable[[], object]]:
    return {
        "anomaly_mode": find("is_anomaly_enabled"),
        "deterministic": find("are_deterministic_algorithms_enabled"),
        "fill_uninitialized_memory": find("_C._get_deterministic_fill_uninitialized_memory"),
        "cudnn_benchmark": find("_C._get_cudnn_benchmark"),
        "matmul_tf32": partial(_allows_tf32, "matmul", "_C._get_cublas_allow_tf32"),
        "cudnn_tf32": partial(_allows_tf32, "conv", "_C._get_cudnn_allow_tf32"),
    }


def _allows_tf32(op: str, old_getter: str) -> object:
    """From torch 2.9, the old getters warn or raise once the job has used the new setters. The new one knows both."""
    precision = find("_C._get_fp32_precision_getter")
    return precision("cuda", op) == "tf32" if precision else find(old_getter)()


def _modules_on_stack() -> list[str]:
    modules = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        modules.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return modules
