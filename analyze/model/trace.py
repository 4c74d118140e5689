"""A trace as it was recorded: what an importer gives the rest of the package. Times are nanoseconds."""

from typing import Annotated

import polars as pl
from msgspec import Struct

from analyze.model.header import Header
from analyze.model.layout import ID, TIME, Layout, look_up
from analyze.model.notices import Notice
from analyze.model.vocabulary import CENSUS_MOMENTS, GPU_KINDS, MEMORY_KINDS

GPU_KIND = pl.Enum(GPU_KINDS)
MEMORY_KIND = pl.Enum(MEMORY_KINDS)

SPANS = Layout(
    name_id=(ID, "its name, in `names`"),
    thread=(pl.UInt32, "the host thread, numbered from 0 over all processes"),
    start=(TIME, "when it began"),
    end=(TIME, "when it ended"),
)
OPS = Layout(
    SPANS,
    process=(pl.UInt32, "the host process, numbered from 0"),
    sequence=(pl.Int64, "autograd's number, which a backward node shares with the op that made it"),
    forward_thread=(pl.Int32, "autograd's own id of the thread that ran forward; 0 on forward ops"),
    inputs_id=(ID, "its arguments, in `inputs`"),
    collective_id=(ID, "the collective that it starts, in `collectives`"),
    compiled_id=(ID, "the generated kernel that it launches, in `compiled_kernels`"),
)
RANGES = Layout(SPANS, OPS.only("inputs_id"))
CALLS = Layout(
    SPANS,
    correlation=(pl.Int64, "the number that it shares with the GPU events and sync records that it caused"),
    kernel_name_id=(ID, "the kernel that it launches, in `names`; only ROCm says"),
)
GPU_EVENTS = Layout(
    SPANS.only("name_id"),
    kind=(GPU_KIND, "kernel, copy or memset"),
    device=(pl.Int64, "the GPU"),
    stream=(pl.Int64, "the stream"),
    start=(TIME, "when it began; null if the recorded time is impossible"),
    end=(TIME, "when it ended; null with `start`"),
    dur=(TIME, "how long it took, which counts even without a start"),
    correlation=(pl.Int64, "the number that it shares with its launch"),
    bytes=(pl.Int64, "what a copy, memset or collective moved"),
    collective_id=(ID, "its collective, in `collectives`"),
    blocks=(pl.Int64, "the thread blocks in a kernel's grid, where the trace says"),
)
SYNCS = Layout(
    SPANS.only("name_id", "start", "end"),
    device=(pl.Int64, "the GPU"),
    stream=(pl.Int64, "the stream that waits, or that the host waits for; null for none"),
    correlation=(pl.Int64, "the number that it shares with its runtime call"),
    event_id=(pl.Int64, "the CUDA event that is recorded or waited for"),
    awaited_stream=(pl.Int64, "the stream on which that event was recorded, where the trace says"),
    awaited_correlation=(pl.Int64, "the correlation of the call that recorded it, where the trace says"),
)
MEMORY = Layout(
    SPANS.only("thread", "start"),
    device=(pl.Int64, "the GPU; null for host memory"),
    change=(pl.Int64, "bytes allocated; negative for a release"),
    address=(pl.Int64, "the block"),
    allocated=(pl.Int64, "the allocator's bytes in use afterwards"),
    reserved=(pl.Int64, "the bytes that it holds afterwards"),
)
FAILED_ALLOCATIONS = MEMORY.only("thread", "start", "device", "change", "allocated", "reserved")
CENSUS = Layout(
    MEMORY.only("address"),
    moment=(pl.Enum(CENSUS_MOMENTS), "when `capture` found this block of GPU memory in use"),
    bytes=(pl.Int64, "its size"),
    kind=(MEMORY_KIND, "what it holds; null if no tensor showed that"),
    module=(pl.String, "the dotted path of the module that it belongs to"),
    holder=(pl.String, "a parameter's or a state's own name, or the autograd node that saved it"),
    dims=(pl.List(pl.Int64), "its tensor's shape"),
    dtype=(pl.String, "the short name of that tensor's type"),
)
COLLECTIVES = Layout(
    collective=(pl.String, "the operation, such as allreduce"),
    message_bytes=(pl.Int64, "the larger of its input and output"),
    group=(pl.String, "the process group's name"),
    group_size=(pl.Int64, "ranks in the group"),
    group_description=(pl.String, "what the job calls the group, such as mesh_tp"),
    group_ranks=(pl.String, "its ranks, as the profiler lists them; long lists are cut"),
    source_rank=(pl.Int64, "the peer of a receive"),
    target_rank=(pl.Int64, "the peer of a send"),
    group_sequence=(pl.Int64, "its place among the group's collectives"),
    comms_id=(pl.String, "an id that the same call has on every rank"),
)
COMPILED_KERNELS = Layout(
    flops=(pl.Float64, "Inductor's count for one launch, where it was asked for"),
    bytes=(pl.Float64, "the same for bytes"),
    block_size=(pl.Int64, "elements or rows that one thread block takes, if its grid has one axis"),
)


class Trace(Struct, frozen=True, eq=False):
    header: Header
    notices: list[Notice]
    names: pl.Series  # each distinct name once
    inputs: pl.Series  # each distinct `Inputs` once, as JSON
    processes: pl.Series  # the process of each thread
    ops: Annotated[pl.DataFrame, OPS]
    ranges: Annotated[pl.DataFrame, RANGES]  # from record_function
    frames: Annotated[pl.DataFrame, SPANS]  # Python functions
    calls: Annotated[pl.DataFrame, CALLS]  # to the GPU's runtime and driver
    overhead: Annotated[pl.DataFrame, SPANS]  # the profiler's and the driver's own work, and garbage collections
    lines: Annotated[pl.DataFrame, SPANS]  # the user's code, as `train.py:84 in main`; none overlap on a thread
    gpu: Annotated[pl.DataFrame, GPU_EVENTS]
    syncs: Annotated[pl.DataFrame, SYNCS]
    memory: Annotated[pl.DataFrame, MEMORY]
    out_of_memory: Annotated[pl.DataFrame, FAILED_ALLOCATIONS]
    census: Annotated[pl.DataFrame, CENSUS]
    collectives: Annotated[pl.DataFrame, COLLECTIVES]
    compiled_kernels: Annotated[pl.DataFrame, COMPILED_KERNELS]

    def name(self, id_column: str = "name_id") -> pl.Expr:
        return look_up(self.names, id_column)
