"""What was allocated before the recording, inferred: parameters, the optimizer's state, gradients that are kept."""

import polars as pl

from analyze.analysis.memory.blocks import BLOCKS
from analyze.analysis.memory.weights import Weight, Weights
from analyze.analysis.scope import Scope
from analyze.known.memory import state_multiples

_STATE = BLOCKS.only("kind", "module", "layer_id", "holder", "dims", "dtype", "bytes")
# cuBLAS gets a workspace for each thread that multiplies, forward's and backward's. From ATen's CublasHandlePool.cpp.
_WORKSPACE, _WORKSPACE_FROM_HOPPER = 8320 << 10, 32 << 20
_HOPPER = 9
_MOSTLY = 0.5


class _Unexplained:
    """Bytes that nothing accounts for, and the stand-ins that have taken some of them."""

    def __init__(self, size: int) -> None:
        self.left = size
        self.rows: list[tuple[object, ...]] = []

    def take(self, kind: str, holder: str | None, weights: list[Weight], multiple: float, spare: int = 0) -> None:
        """All of them, if that leaves `spare` bytes."""
        sizes = [int(weight.bytes * multiple) for weight in weights]
        if sum(sizes) <= self.left - spare:
            self.rows += [
                (kind, weight.module, weight.layer_id, holder, weight.dims, weight.dtype, size)
                for weight, size in zip(weights, sizes, strict=True)
                if size
            ]
            self.left -= sum(sizes)

    def take_what_fits(self, kind: str, weights: list[Weight], multiple: float) -> None:
        self.take(kind, None, weights, min(multiple, self.left / (sum(weight.bytes for weight in weights) or 1)))


def inferred_state(
    scope: Scope, weights: Weights, gradients: pl.DataFrame, seen: dict[str, int], unexplained: int
) -> pl.DataFrame:
    """Stand-ins for blocks, the surest first, as far as they fit into the `unexplained` bytes.

    `gradients` are the blocks that a backward pass leaves, and `seen` has the most that the events show of each kind.
    """
    is_sharded = seen["parameters"] > 0  # then ops show whole weights, and only the gradients show this rank's part
    trained = weights.trained
    if is_sharded or not trained:
        trained = [Weight(*row) for row in gradients.select(Weight._fields).rows()]
    most_of_them = _MOSTLY * sum(weight.bytes for weight in trained)
    least, most = (0, 0) if seen["optimizer_state"] > most_of_them else state_multiples(optimizer_names(scope))
    keeps_gradients = seen["gradients"] < most_of_them
    shards = (scope.linked.header.world_size or 1) if is_sharded else 1

    room, workspaces = _Unexplained(unexplained), workspace_bytes(scope) * (2 if scope.workload.trains else 1)
    room.take_what_fits("parameters", trained, 1)
    if keeps_gradients:
        room.take("gradients", None, trained, 1)
    room.take_what_fits("optimizer_state", trained, least)  # ZeRO leaves each rank a part
    for weight, is_doubtful in sorted(weights.frozen(), key=lambda found: found[1]):
        room.take("parameters", "frozen", [weight], 1 / shards, workspaces if is_doubtful else 0)
    if not (is_sharded or keeps_gradients) and (scope.linked.groups["role"] == "dp").any():
        room.take("gradients", "DDP's buckets", trained, 1)
    for _ in range(round(most - least)):
        room.take("optimizer_state", None, trained, 1, workspaces // 2)
    return _STATE.from_rows(room.rows).with_columns(is_inferred=True)


def optimizer_names(scope: Scope) -> list[str]:
    linked = scope.linked
    ranges = linked.ranges.filter(pl.col("kind") == "optimizer_step")
    return linked.header.memory.optimizers or ranges.select(linked.name().unique(maintain_order=True))["name"].to_list()


def workspace_bytes(scope: Scope) -> int:
    generations = [device.generation or 0 for device in scope.linked.header.devices]
    return _WORKSPACE_FROM_HOPPER if max(generations, default=0) >= _HOPPER else _WORKSPACE
