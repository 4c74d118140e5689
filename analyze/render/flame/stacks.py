"""The `flame` table as stacks, and those as boxes side by side."""

from dataclasses import dataclass, field
from sys import intern
from typing import NamedTuple

import polars as pl

from analyze.model.vocabulary import PHASES
from analyze.render import palette
from analyze.render.cells import cell, visible
from analyze.render.flame.launcher import Stack, without_launchers
from analyze.render.kernel_labels import distinct_labels
from analyze.report.model import Report, Table
from analyze.report.schema import Column

NO_STACK = "(no stack)"
_FRAME_COLOURS = ("#DCE3EE", "#CFD8E7")  # pale, so that the kernels' classes stand out
_PHASE_COLOUR = "#A6B4CC"
_MODULE_COLOUR = "#F2E2C2"
_MODULE_PREFIX = "nn.Module: "  # torch's; in a narrow box it would be all that shows


class Box(NamedTuple):
    name: str
    colour: str
    depth: int
    start_ns: int
    width_ns: int
    folded: list[str]  # the frames that it stands for, if several


@dataclass
class _Node:
    ns: int = 0
    children: dict[str, "_Node"] = field(default_factory=dict)


def stacks(table: Table, measure: str) -> list[tuple[str, int]]:
    ns = (pl.col(f"{measure}_us") * 1000).round().cast(pl.Int64)
    rows = table.frame.select("call_stack", ns=ns).filter(pl.col("ns") > 0).rows()
    return [(visible(stack or NO_STACK), time) for stack, time in rows]


def folded(report: Report, measure: str) -> bytes:
    """A line for each stack with its nanoseconds, as flamegraph.pl and speedscope read them."""
    return "".join(f"{stack} {ns}\n" for stack, ns in stacks(report.table("flame"), measure)).encode()


def boxes(report: Report, table: Table, measure: str, most: int) -> tuple[list[Box], int]:
    """The `most` widest boxes, each before its children, and the number left out. Their time stays in the parent."""
    root = _Node()
    # Callers recur in every stack, so one copy of each name saves most of the memory.
    split = [Stack(list(map(intern, stack.split(";"))), ns) for stack, ns in stacks(table, measure)]
    shortened, hidden = without_launchers(split)
    for frames, ns in shortened:
        node = root
        node.ns += ns
        for name in frames:
            node = node.children.get(name) or node.children.setdefault(name, _Node())
            node.ns += ns
    # A kernel in two classes takes the colour of the one that comes first, where it spends most.
    kernels = report.frame("kernels").select("kernel", "class").reverse().rows() if measure == "gpu" else []
    classes = {_as_frame(kernel): palette.of_class(name) for kernel, name in kernels}
    phases = {f"[{phase}]": _PHASE_COLOUR for phase in PHASES}
    found: list[Box] = []
    pending = [("all", root, 0, 0)] if root.ns else []
    while pending:
        name, node, depth, start = pending.pop()
        colour = (None if node.children else classes.get(name)) or phases.get(name, _FRAME_COLOURS[depth % 2])
        if name.startswith(_MODULE_PREFIX):
            name, colour = name.removeprefix(_MODULE_PREFIX), _MODULE_COLOUR
        found.append(Box(name, colour, depth, start, node.ns, hidden.get(name, [])))
        children = []
        for child_name, child in sorted(node.children.items(), key=lambda pair: (-pair[1].ns, pair[0])):
            children.append((child_name, child, depth + 1, start))
            start += child.ns
        pending += reversed(children)
    widest = sorted(range(len(found)), key=lambda index: -found[index].width_ns)[:most]
    return [found[index] for index in sorted(widest)], len(found) - len(widest)


def kernel_names(report: Report, found: list[Box]) -> list[tuple[str, list[list[str]]]]:
    """For each box's name, the kernels that it is short for: their full names and labels, as the tables show them."""
    kernels, shown = report.frame("kernels"), {box.name for box in found}
    rows = kernels.select("kernel", "name", distinct_labels(kernels).alias("label")).unique(maintain_order=True)
    names: dict[str, list[list[str]]] = {}
    for kernel, *spellings in rows.drop_nulls().rows():
        if _as_frame(kernel) in shown:
            names.setdefault(_as_frame(kernel), []).append([cell(text, Column("name")) for text in spellings])
    return list(names.items())


def _as_frame(kernel: str | None) -> str:
    return visible(kernel or "").replace(";", " ")
