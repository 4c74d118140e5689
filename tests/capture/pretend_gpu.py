"""A stand-in for torch's GPU allocator, over real CPU tensors. It knows their storages, and nothing of their uses."""

import inspect

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from capture import memory
from capture.census import allocator, window
from capture.out_of_memory import observer, watch

TOTAL, OUTSIDE, CACHED = 2**30, 2**20, 4096


class PretendGpu(TorchDispatchMode):
    """Inside it, each new storage is a block, and a request fails if `refuses(op, bytes)` says so."""

    def __init__(self, setattr=setattr):
        super().__init__()
        self.refuses = lambda op, size: False
        self.has_observers = True
        self.peak = 0
        self.at_failure = None
        self._storages = {}
        setattr(allocator, "device_of", lambda gpu: torch.device("cpu"))
        for module in (window, watch):
            setattr(module, "main_gpu", lambda: 0)
        setattr(memory, "main_gpu", lambda: None)
        properties = {"name": "Pretend", "total_memory": TOTAL, "major": 9, "minor": 0, "multi_processor_count": 132}
        for name, function in {
            "get_allocator_backend": lambda: "native",
            "get_per_process_memory_fraction": lambda gpu: 0.5,
            "get_device_properties": lambda gpu: type("Properties", (), properties),
            "mem_get_info": lambda gpu: (TOTAL - OUTSIDE - CACHED - self.allocated(), TOTAL),
            "memory_allocated": lambda gpu: self.allocated(),
            "memory_reserved": lambda gpu: self.allocated() + CACHED,
            "memory_snapshot": self._segments,
            "memory_stats_as_nested_dict": lambda gpu: {
                "allocated_bytes": {"all": {"current": self.allocated(), "peak": self.peak}}
            },
        }.items():
            setattr(torch.cuda, name, function)

    def blocks(self):
        """The size at each address. FSDP resizes storages, so they are asked each time."""
        storages = [torch.UntypedStorage._new_with_weak_ptr(ref.cdata) for ref in self._storages.values()]
        return {
            storage.data_ptr(): storage.nbytes() for storage in storages if storage is not None and storage.nbytes()
        }

    def allocated(self):
        return sum(self.blocks().values())

    def _segments(self):
        spans = [(address, size, "active_allocated") for address, size in self.blocks().items()]
        return [
            {
                "device": 0,
                "address": address,
                "total_size": size,
                "blocks": [{"size": size, "requested_size": size, "state": state}],
            }
            for address, size, state in [*spans, (8, CACHED, "inactive")]
        ]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper, which comes back with its inner tensors
        result = op(*args, **(kwargs or {}))
        self._storages = {key: ref for key, ref in self._storages.items() if not ref.expired()}
        for tensor in tree_leaves(result):
            if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_meta:
                continue
            storage = tensor.untyped_storage()
            if storage._cdata not in self._storages:
                if self.refuses(op.__name__.partition(".")[0], size := storage.nbytes()):
                    del result, tensor, storage
                    self._fail(size)
                self._storages[storage._cdata] = StorageWeakRef(storage)
                self.peak = max(self.peak, self.allocated())
        return result

    def _fail(self, size):
        self.at_failure = self.blocks()
        if self.has_observers:
            observer._observe(0, size, TOTAL // 2, 0)
        asked = f"{size} bytes" if size <= 1024 else f"{size / 1024:.2f} KiB"
        raise torch.cuda.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {asked}. GPU 0 has a total capacity of 1.00 GiB of which 3.00 MiB "
            "is free. Of the allocated memory 1.50 MiB is allocated by PyTorch, and 0.50 MiB is reserved by PyTorch "
            "but unallocated."
        )


# The real allocator is C++, and so has no line and no name in a traceback.
for _function in (PretendGpu._fail, inspect.unwrap(PretendGpu.__torch_dispatch__)):
    _function.__code__ = _function.__code__.replace(co_filename="<allocator>", co_name="<allocator>")
