"""Hand freed memory back to the system."""

import contextlib
import ctypes
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8  # mallopt's numbers for its settings
_LARGE_BLOCK_BYTES = 4 << 20  # numpy asks for huge pages from this size on, so a fresh block is cheap
_SPARE_BYTES = 16 << 20  # enough for the reader to reuse its buffers


def return_large_blocks() -> None:
    """Makes glibc give each back when it is freed. This changes the whole process, so only the command may call it."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
            ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, _SPARE_BYTES)
            ctypes.CDLL(None).mallopt(_ARENA_MAX, 1)  # so that threads reuse each other's smaller blocks


def trim_heap() -> None:
    """glibc keeps the blocks that numpy freed, and polars, which has an allocator of its own, cannot reuse them."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):  # musl has no such call, and needs none
            ctypes.CDLL(None).malloc_trim(0)
