"""DDP's buckets of gradients. It keeps them out of Python's reach, so only their sizes tell them."""

from collections import Counter
from typing import Any

from .allocator import Block
from .names import GRADIENTS, TEMPORARIES, Row


def name_buckets(rows: dict[Block, Row], ddp: Any) -> None:
    """Never call it as a request fails: reading DDP's log takes the lock that DDP holds while it allocates."""
    if getattr(ddp, "logger", None) is None or not hasattr(ddp, "_get_ddp_logging_data"):
        return
    log = ddp._get_ddp_logging_data()
    listed = str(log.get("rebuilt_bucket_sizes") or log.get("bucket_sizes", "")).split(",")
    sizes = Counter[int | None](int(size) for size in listed if size.strip().isdecimal())
    for block, row in rows.items():
        is_plain = row.kind is None or (row.kind == TEMPORARIES and len(row.shape or ()) == 1)
        if sizes[block.requested] and (is_plain or (row.kind == GRADIENTS and ddp.gradient_as_bucket_view)):
            sizes[block.requested] -= 1
            rows[block] = row._replace(kind=GRADIENTS, name="ddp_bucket")
