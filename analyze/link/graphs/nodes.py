"""The two sides of a match: the kernels of a replayed graph, and the launches that a reference has ops for."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import prod
from typing import NamedTuple

import polars as pl

from analyze.link.launches import IS_JOBS_KERNEL
from analyze.model.inputs import Inputs
from analyze.model.layout import look_up
from analyze.model.linked import Linked
from analyze.model.vocabulary import MATRIX_CLASSES
from analyze.names.rules import ClassRule, classify


class Replayed(NamedTuple):
    """A GPU event of a graph."""

    name: str
    work_class: str  # by its name alone
    blocks: int | None
    is_kernel: bool  # and not a copy or memset
    is_generated: bool  # by Inductor
    is_row_kernel: bool
    is_vectorized: bool
    stream: int
    start: int
    dur: int


class Node(NamedTuple):
    """A reference's launch."""

    row: int  # in its `launches`
    name: str | None  # its kernel's; a capture on CUDA does not say
    work_class: str
    blocks: int | None
    is_kernel: bool
    is_generated: bool
    dur: int
    op: str | None
    op_id: int | None
    is_aten: bool
    in_optimizer: bool
    inputs_id: int | None
    block_size: int | None  # of a generated kernel


@dataclass(frozen=True)
class Reference:
    linked: Linked
    captured: pl.DataFrame  # from `captured_calls`; if it is empty, the launches that ran are matched
    number: int | None = None  # if `capture` kept it: that of the `graph/N` ranges around its replays
    is_given: bool = False  # it is a file of its own, and so should fit every graph

    @cached_property
    def graphs(self) -> list[list[Node]]:
        """The launches of each graph that it captured."""
        calls = self.captured.select("correlation", "capture", is_named=pl.col("kernel_name_id").is_not_null())
        launches = self._launches.join(calls.unique("correlation"), on="correlation", maintain_order="left")
        launches = launches.with_columns(name=pl.when("is_named").then("name"))
        graphs: dict[int, list[Node]] = {}
        for capture, node in zip(launches["capture"], self._nodes(launches), strict=True):
            graphs.setdefault(capture, []).append(node)
        return list(graphs.values())

    @cached_property
    def run(self) -> list[Node]:
        """Those that ran one by one."""
        if self.captured.height or not self.linked.has_ops:
            return []
        return self._nodes(self._launches.drop_nulls("call_id"))

    @cached_property
    def inputs(self) -> list[Inputs]:
        return list(map(Inputs.from_json, self.linked.inputs))

    def batch_size(self, nodes: list[Node]) -> int | None:
        """In tokens: the commonest number of rows in the first matrix of its GEMMs, or else of the next GEMM."""
        inputs_ids = [node.inputs_id for node in nodes if node.work_class == "gemm"]
        if not inputs_ids:
            at = bisect_left(self._gemms, max(node.row for node in nodes), key=lambda gemm: gemm[0])
            inputs_ids = [inputs_id for _, inputs_id in self._gemms[at : at + 1]]
        rows: Counter[int] = Counter()
        for inputs_id, count in Counter(inputs_ids).items():
            shapes = [] if inputs_id is None else self.inputs[inputs_id].shapes()
            if matrix := next((shape for shape in shapes if len(shape) > 1), None):
                rows[prod(matrix[:-1])] += count
        return rows.most_common(1)[0][0] if rows else None

    @cached_property
    def _gemms(self) -> list[tuple[int, int | None]]:
        """The row and `inputs_id` of each."""
        return self._launches.filter(pl.col("class") == "gemm").select("row", "inputs_id").rows()

    @property
    def _launches(self) -> pl.DataFrame:
        return self.linked.launches.with_row_index("row")

    def _nodes(self, launches: pl.DataFrame) -> list[Node]:
        ops = self.linked.ops
        block_size = self.linked.compiled_kernels["block_size"].gather(ops["compiled_id"].gather(launches["op_id"]))
        columns = launches.with_columns(
            block_size,
            look_up(ops["is_aten"], "op_id").fill_null(False),
            work_class="class",
            is_kernel=IS_JOBS_KERNEL,
            is_generated="is_triton_kernel",
            in_optimizer=pl.col("phase").eq_missing("optimizer"),
        )
        return list(map(Node._make, columns.select(Node._fields).rows()))


def is_matrix(event: Replayed | Node) -> bool:
    return event.is_kernel and event.work_class in MATRIX_CLASSES


def replay_table(launches: pl.DataFrame) -> pl.DataFrame:
    """For each graph launch, in order: its `rows` of the launches, stream by stream, and their `signature`."""
    return (
        launches.with_row_index("rows")
        .filter("graph")
        .sort("launch_start", "call_id", "stream", "rows")
        .group_by("call_id", maintain_order=True)
        .agg(
            "rows",
            pl.col("thread", "launch_start").first(),
            signature=pl.struct("name_id", "blocks", pl.col("stream").rle_id()).hash(),
        )
        .with_columns(pl.col("signature").hash())
    )


def replayed_graphs(launches: pl.DataFrame, rows: pl.Series, rules: list[ClassRule]) -> list[list[Replayed]]:
    """The events of each list of `rows`."""
    launches = launches[rows.explode(empty_as_null=False)]
    classes = {name: classify(None, name, False, rules) for name in launches["name"].unique()}
    columns = launches.with_columns(
        pl.col("start").fill_null(0),
        work_class=pl.col("name").replace_strict(classes),
        is_kernel=IS_JOBS_KERNEL,
        is_generated="is_triton_kernel",
        is_vectorized="is_vectorized_kernel",
    )
    events = map(Replayed._make, columns.select(Replayed._fields).rows())
    return [list(islice(events, count)) for count in rows.list.len()]
