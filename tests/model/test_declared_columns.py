"""Every table of events has the columns and types that it declares, whatever the trace lacks."""

from typing import get_type_hints

import polars as pl
import pytest
from msgspec.structs import asdict
from polars.testing import assert_frame_equal

from analyze.costs.work import cost_work
from analyze.link.linker import link
from analyze.model.forest import Forest
from analyze.model.vocabulary import FROM_MARKERS
from analyze.names.interpret import interpret
from analyze.read.reader import read_trace
from tests.builders import SAMPLES, TraceBuilder
from tests.serving.server import mixed_load

TARGETS = {
    "name_id": "names",
    "kernel_name_id": "names",
    "inputs_id": "inputs",
    "collective_id": "collectives",
    "compiled_id": "compiled_kernels",
    "exchange_id": "exchanges",
    "group_id": "groups",
    "module_id": "modules",
    "layer_id": "layers",
    "iteration": "iterations",
    "op_id": "ops",
    "reference_op_id": "reference_ops",
    "node_id": "ops",
    "origin_id": "ops",
    "call_id": "calls",
    "module_call_id": "module_calls",
    "frame_id": "frames",
    "range_id": "ranges",
    "origin_range_id": "ranges",
    "waiting_range_id": "ranges",
}


def cpu_only(trace):
    trace.op("aten::mm", 0, 5, dims=[[2, 3], [3, 4]])


def gpu_only(trace):
    trace.kernel("sgemm", 0, 5)


def one_range(trace):
    trace.range("mine", 0, 5)


def serving(trace):
    trace.events = mixed_load(2).events


SAMPLED = ["generate_stacks", "attention_cuda_graphs", "ranks/ddp_rank0", "moe_grouped"]


@pytest.fixture(params=[*SAMPLED, cpu_only, gpu_only, one_range, serving])
def path(request, tmp_path):
    if isinstance(request.param, str):
        return SAMPLES / f"{request.param}.pt.trace.json.gz"
    trace = TraceBuilder()
    request.param(trace)
    return trace.write(tmp_path / "trace.json")


def tables_of(stage):
    return {name: table for name, table in asdict(stage).items() if isinstance(table, pl.DataFrame)}


def test_columns_and_ids(path):
    trace = read_trace(path)
    named = interpret(trace)
    linked = link(named, [], None)
    for stage in (trace, named, linked, cost_work(linked, Forest(linked.ops))):
        hints = get_type_hints(type(stage), include_extras=True)
        for name, table in tables_of(stage).items():
            (layout,) = hints[name].__metadata__
            assert dict(table.schema) == dict(layout.schema), f"{type(stage).__name__}.{name}"

    for name, table in tables_of(linked).items():
        for column in table.select(pl.col(pl.UInt32).exclude("thread", "own_thread")):
            target = name if column.name == "parent_id" else TARGETS[column.name]
            target = name if (name, target) == ("reference_ops", "ops") else target
            assert (column < len(getattr(linked, target))).all(), f"{name}.{column.name}"
    for name in ("op_id", "call_id", "range_id", "module_call_id", "frame_id"):
        ids = getattr(linked, TARGETS[name])[name]
        assert ids.to_list() == list(range(len(ids)))
    kept = (linked.ops, linked.launches, linked.syncs, linked.memory)
    assert list(map(len, kept)) == list(map(len, (trace.ops, trace.gpu, trace.syncs, trace.memory)))
    own_waits = 2 if trace.header.from_capture and trace.gpu.height else 0  # at capture's start and stop
    assert linked.calls.height == trace.calls.height - own_waits
    markers = linked.steps.height if linked.step_source == FROM_MARKERS else 0
    module_ranges = named.ranges.filter(kind="module").height
    assert linked.ranges.height + markers + module_ranges == trace.ranges.height


def test_no_stage_changes_its_input():
    path = SAMPLES / "moe_grouped.pt.trace.json.gz"
    trace = read_trace(path)
    named = interpret(trace)
    link(named, [], None)
    for used, fresh in ((trace, read_trace(path)), (named, interpret(read_trace(path)))):
        assert used.notices == fresh.notices
        for name, table in tables_of(used).items():
            assert_frame_equal(table, getattr(fresh, name))
