"""How much of each batch is padding, from its masks. No op runs, nothing waits for the GPU, and no tensor is kept.

A mask on the host is copied as bytes. One on a GPU is read after the trace, if the job itself still has it then.
"""

import ctypes
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from inspect import unwrap
from typing import Any

import torch
from torch import nn

from .module_calls import MODULE_CALL
from .patches import Call, Observation, Patches
from .private import find

COST = "the share of padding is unknown"
# The names whose meaning is settled, each with whether a true value marks padding.
_MARKS_PADDING = {"attention_mask": False, "decoder_attention_mask": False}
_MARKS_PADDING |= dict.fromkeys(("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask"), True)
_MOST_BYTES = 16 << 20  # of all masks together, which bounds the time to copy them
_MOST_ROWS = 8192  # bounds the header, and is plenty for a share
_DEVICES = ("cpu", "cuda")  # on a lazy one, reading would start work
_RECENT = 4  # masks that a model's layers may be passing on to each other


@dataclass
class _Mask:
    marks_padding: bool
    shape: tuple[int, ...]
    is_trained: bool
    tensor: "weakref.ref[torch.Tensor]"
    version: int | None
    content: bytes | None

    def lengths(self) -> list[int]:
        """Masks of packed rows number their sequences, so any value but 0 is a token."""
        rows, width = self.shape
        content = self.content or b""
        values = memoryview(content).cast({1: "b", 2: "h", 4: "i", 8: "q"}[len(content) // (rows * width)])  # type: ignore[call-overload]
        zeros = (values[row * width : (row + 1) * width].tolist().count(0) for row in range(rows))
        return [count if self.marks_padding else width - count for count in zeros]


class MaskWatch:
    """Loaders are watched from the warm-up step on, as they may be read ahead, and modules in the traced steps."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        self._loaded: list[_Mask] = []
        self._passed: list[_Mask] = []

    def watching_loaders(self) -> Patches:
        patches = Patches(COST)
        patches.observe("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__", self._look_at_batch)
        return patches

    def watching_modules(self) -> Patches:
        """Only while module ranges are on, which hide this hook from torch.compile."""
        patches = Patches(COST)
        patches.observe(torch, MODULE_CALL, self._look_at_call)
        return patches

    def read_from_gpu(self) -> None:
        """Once the GPU is done and the profiler has stopped."""
        if torch.cuda.is_initialized() and torch.cuda.get_sync_debug_mode():  # type: ignore[no-untyped-call]
            return
        with _unseen():
            for mask in self._passed if not self._loaded else ():
                tensor = mask.tensor()
                if mask.content is None and tensor is not None and _version(tensor) == mask.version:
                    mask.content = _bytes_of(tensor.cpu())

    def facts(self) -> dict[str, Any]:
        """What the model took, unless the loaders show more of it."""
        passed = [mask for mask in self._passed if mask.is_trained] or self._passed
        known = [mask for mask in passed if mask.content]
        masks = known if known and len(known) == len(passed) else self._loaded or known
        return {"masks": [{"width": mask.shape[1], "lengths": mask.lengths()} for mask in masks]} if masks else {}

    def _look_at_batch(self) -> Observation:
        batch = yield
        for part in batch[:2] if type(batch) in (list, tuple) else [batch]:  # as in `inputs, labels`
            # A tokenizer's batch is a UserDict. Other mappings could run the job's code.
            named = vars(part).get("data") if isinstance(part, Mapping) and hasattr(part, "__dict__") else None
            if isinstance(named := part if isinstance(part, dict) else named, dict):
                self._note(self._loaded, named, only_on_host=True)

    def _look_at_call(self, module: nn.Module, *, call: Call) -> None:
        arguments, named = call
        if module is self._model and len(arguments) > 2:
            code = getattr(unwrap(type(module).forward), "__code__", None)
            named = dict(zip(code.co_varnames[: code.co_argcount] if code else (), arguments, strict=False)) | named
        if named and not torch.compiler.is_compiling():
            self._note(self._passed, named, only_on_host=False)

    def _note(self, masks: list[_Mask], named: dict[str, Any], *, only_on_host: bool) -> None:
        for name, marks_padding in _MARKS_PADDING.items():
            if type(tensor := dict.get(named, name)) is not torch.Tensor:
                continue
            with _unseen(), suppress(RuntimeError):  # one without storage, as under vmap
                if not _is_mask(tensor) or (only_on_host and not tensor.is_cpu) or not _has_room(masks, tensor):
                    continue
                version = _version(tensor)
                if not any(mask.tensor() is tensor and mask.version == version for mask in masks[-_RECENT:]):
                    content, trains = _bytes_of(tensor) if tensor.is_cpu else None, torch.is_grad_enabled()
                    masks.append(_Mask(marks_padding, (*tensor.shape,), trains, weakref.ref(tensor), version, content))


def _unseen() -> AbstractContextManager[None]:
    """By the job's function modes."""
    unseen: AbstractContextManager[None] = (find("_C.DisableTorchFunction") or nullcontext)()
    return unseen


def _is_mask(tensor: torch.Tensor) -> bool:
    """One of floats is added to the scores, and one of more dimensions is causal too."""
    is_whole = not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
    is_dense = tensor.layout == torch.strided and not tensor.is_nested and tensor.device.type in _DEVICES
    return is_whole and is_dense and tensor.dim() == 2 and tensor.numel() > 0 and _is_compact(tensor)


def _is_compact(tensor: torch.Tensor) -> bool:
    """On the host, rows may be cut out of longer ones. A GPU would need memory to gather those."""
    return tensor.is_contiguous() or (tensor.is_cpu and tensor.stride(1) == 1)


def _has_room(masks: list[_Mask], tensor: torch.Tensor) -> bool:
    rows, size = sum(mask.shape[0] for mask in masks), sum(len(mask.content or b"") for mask in masks)
    return rows < _MOST_ROWS and size + tensor.numel() * tensor.element_size() <= _MOST_BYTES


def _version(tensor: torch.Tensor) -> int | None:
    """It counts the writes to a tensor, except under inference_mode."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def _bytes_of(tensor: torch.Tensor) -> bytes | None:
    """Even `tolist` and `numpy` would put ops into the trace."""
    (rows, width), size, start = tensor.shape, tensor.element_size(), tensor.data_ptr()
    if not start:
        return None
    if tensor.is_contiguous():
        return ctypes.string_at(start, rows * width * size)
    return b"".join(ctypes.string_at(start + row * tensor.stride(0) * size, width * size) for row in range(rows))
