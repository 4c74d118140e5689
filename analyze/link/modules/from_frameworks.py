"""Module calls from the ranges that Lightning's profiler and FSDP2 leave, as `capture`'s would name them."""

import polars as pl

from analyze.model.layout import Layout
from analyze.model.named import NamedTrace
from analyze.model.trace import SPANS
from analyze.names.modules import fsdp_module, lightning_module

CALLS = Layout(SPANS, category=(pl.String, "what kind of module it is"), path=(pl.String, "its dotted path"))


def lightning_calls(trace: NamedTrace) -> pl.DataFrame:
    ranges = SPANS.select(trace.ranges.filter(pl.col("kind") == "lightning_module"))
    modules = {name_id: lightning_module(trace.names[name_id]) for name_id in ranges["name_id"].unique()}
    return CALLS.from_rows((*span, *modules[span[0]]) for span in ranges.rows())


def fsdp_calls(trace: NamedTrace) -> pl.DataFrame:
    """A module runs from its `pre_forward` range through its `post_forward`. A rerun has no second one."""
    hooks = trace.ranges.filter(pl.col("kind").is_in(["fsdp_pre_forward", "fsdp_post_forward"])).sort("start")
    modules = {name_id: fsdp_module(trace.names[name_id]) for name_id in hooks["name_id"].unique()}
    if not any(path for _, path in modules.values()):
        return CALLS.from_rows([])  # the root alone says nothing
    begun: dict[tuple[int, tuple[str, str]], int] = {}
    calls = []
    for name_id, thread, start, end, kind in hooks.select(*SPANS.fields, "kind").rows():
        module = modules[name_id]
        if kind == "fsdp_pre_forward":
            begun[thread, module] = start
        elif (thread, module) in begun:
            calls.append((name_id, thread, begun.pop((thread, module)), end, *module))
    return CALLS.from_rows(calls)
