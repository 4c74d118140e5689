"""The module tree and its calls, from module ranges and compiled code, else stack frames, else a framework's ranges."""

from typing import NamedTuple

import polars as pl

from analyze.link.modules.from_compiled import Origins, find_origins
from analyze.link.modules.from_frames import tree_from_frames
from analyze.link.modules.from_frameworks import fsdp_calls, lightning_calls
from analyze.link.modules.from_ranges import tree_from_ranges
from analyze.link.modules.tree import Tree, check_depth, in_tree_order
from analyze.model.forest import Forest
from analyze.model.layout import ID, Layout
from analyze.model.linked import LAYERS, MODULES
from analyze.model.named import NamedTrace
from analyze.model.trace import SPANS
from analyze.model.vocabulary import FROM_FSDP, FROM_LIGHTNING, FROM_MODULE_RANGES, FROM_STACK_FRAMES
from analyze.names.modules import category_and_path, generic_path

_MODULES_IN_LAYERS = Layout(MODULES, LAYERS)


class Modules(NamedTuple):
    calls: Forest  # with `module_id`, a row of `table`, and `is_compiled`
    table: pl.DataFrame  # `MODULES`, with the stack and layer that each is in
    source: str | None
    origins: Origins | None  # of compiled code, if `capture` recorded them

    @property
    def reruns_inherit(self) -> bool:
        """FSDP marks no reruns, so they go to the module whose backward set them off."""
        return self.source == FROM_FSDP


def find_modules(trace: NamedTrace, ops: Forest, replayed: Tree) -> Modules:
    """`replayed` has the modules of replayed kernels, which are never called."""
    origins = find_origins(trace, ops)
    source, calls, paths, own = _from_best_source(trace, origins)
    tree = own | {path: module for path, module in replayed.items() if path not in own}
    if "is_compiled" not in calls.spans.columns:
        calls = calls.with_columns(is_compiled=pl.lit(False))
    order = in_tree_order(tree)
    table = _MODULES_IN_LAYERS.from_rows(
        (path, tree[path].category, tree[path].parent, generic_path(path), tree[path].stack, tree[path].layer)
        for path in order
    )
    module_id = paths.replace_strict({path: index for index, path in enumerate(order)}, return_dtype=ID).cast(ID)
    return Modules(calls.with_columns(module_id=module_id), table, source if own else None, origins)


def _from_best_source(trace: NamedTrace, origins: Origins | None) -> tuple[str | None, Forest, pl.Series, Tree]:
    source: str
    if trace.has_ranges("module") or (origins and origins.calls.height):
        ranges = SPANS.select(trace.ranges.filter(kind="module"))
        categories, paths = category_and_path(trace.names.gather(ranges["name_id"]))
        source, named = FROM_MODULE_RANGES, ranges.with_columns(category=categories, path=paths, is_compiled=False)
        if origins:
            named = pl.concat([named, origins.calls.with_columns(is_compiled=True)])
    elif trace.frames["is_module"].any():
        frames = Forest.of(SPANS.select(trace.frames.filter("is_module")))
        check_depth(len(frames.levels))
        return FROM_STACK_FRAMES, frames, *tree_from_frames(frames, trace.names.gather(frames.spans["name_id"]))
    elif trace.has_ranges("lightning_module"):
        source, named = FROM_LIGHTNING, lightning_calls(trace)
    elif trace.has_ranges("fsdp_post_forward"):
        source, named = FROM_FSDP, fsdp_calls(trace)
    else:
        return None, Forest(SPANS.from_rows([])), pl.Series(dtype=pl.String), {}
    calls = Forest.of(named, tie_break=pl.col("path").str.len_bytes())  # a parent's path is the shorter
    return source, calls, *tree_from_ranges(calls)
