"""A trace after linking: its events, tied to each other by ids. Nothing here is a sum. Times are nanoseconds.

A column such as `op_id` holds a row number of that table. A table that others point into has the column too, so its
rows keep their ids when it is filtered.
"""

from typing import Annotated

import polars as pl
from msgspec import Struct

from analyze.model import named, trace, vocabulary
from analyze.model.header import Header
from analyze.model.layout import ID, TIME, Layout, look_up
from analyze.model.notices import Notice

PHASE = pl.Enum(vocabulary.PHASES)
STALL_CAUSE = pl.Enum(vocabulary.STALL_CAUSES)
OPERATION = pl.Enum(vocabulary.OPERATIONS)
GROUP_ROLE = pl.Enum(vocabulary.GROUP_ROLES)
_MOST_OPS_SIDE_BY_SIDE = 1_000_000
_MOST_LAUNCHES_SIDE_BY_SIDE = 250_000  # each has more columns, and is replayed

# Where in the job something happened. Backward work is in the module and layer whose forward op made it.
_PLACE = Layout(
    step=(pl.Int64, "the step's number; null outside the steps"),
    phase=(PHASE, "null where the trace has no ops, or no launch record"),
    module_id=(ID, "the innermost module, in `modules`"),
    layer_id=(ID, "the layer, in `layers`"),
)
_CONTEXT = Layout(
    _PLACE.only("step", "phase", "module_id"),
    op=(pl.String, "the outermost aten op around it, or else the innermost op"),
    line=(pl.String, "the innermost line of the user's own code, or from stacks its function"),
)
_NESTED = Layout(trace.SPANS, parent_id=(ID, "the row of this table that encloses it; parents come first"))

STEPS = Layout(
    step=(pl.Int64, "its number"),
    start=(TIME, "when the host began it"),
    end=(TIME, "when the host was done with it"),
    slot_start=(TIME, "when the step before it was done, on the host and on the GPU"),
    slot_end=(TIME, "when it was done itself"),
)
BATCH = Layout(
    kind=(pl.Enum(vocabulary.ITERATION_KINDS), "null if unknown"),
    requests=(pl.Int64, "the sequences in it"),
    decoding=(pl.Int64, "those that are past their prompt"),
    tokens=(pl.Int64, "the tokens that it computes"),
    padded_tokens=(pl.Int64, "those that a graph computes in their place, padding included"),
    context_tokens=(pl.Int64, "the tokens that its requests attend to, together"),
)
ITERATIONS = Layout(
    Layout(iteration=(ID, "its row")),
    _PLACE.only("step"),
    STEPS.only("start", "end", "slot_start", "slot_end"),
    BATCH,
    follows=(pl.Boolean, "it comes straight after the iteration before, with no wait for requests"),
    model_start=(TIME, "when the host began to launch the model"),
    model_end=(TIME, "when it had launched the model's last matrix work"),
)
MODULES = Layout(
    module=(pl.String, "its dotted path"),
    category=(pl.String, "what kind of module it is"),
    parent=(pl.String, "the path of the module that holds it; parents come first"),
    generic_path=(pl.String, "its path with N for each index, which is the same in every layer"),
)
LAYERS = Layout(
    stack=(pl.String, "the run of layers that it is in, such as an encoder"),
    layer=(pl.Int32, "its index there"),
)
OPS = Layout(
    Layout(op_id=(ID, "its row")),
    _NESTED,
    trace.OPS.only("inputs_id", "collective_id", "compiled_id"),
    named.OP_TRAITS.only("is_aten", "is_view", "is_detach", "is_sparse", "is_math_attention"),
    named.OP_TRAITS.only("is_gpu_only", "is_cpu_only", "stores_gradient"),
    _PLACE,
    Layout(**{"class": (named.CLASS, "only in a trace with no GPU work, where ops stand in for kernels")}),
    node_id=(ID, "the backward node that it is in or is, in `ops`"),
    origin_id=(ID, "for a backward node, the forward op that made it, in `ops`"),
    module_call_id=(ID, "the innermost module call that wholly encloses it, in `module_calls`"),
    frame_id=(ID, "the frame that answers for it, in `frames`"),
)
CALLS = Layout(
    Layout(call_id=(ID, "its row")),
    trace.CALLS,
    named.CALL_TRAITS,
    _PLACE.only("step"),
    op_id=(ID, "the innermost op around it, in `ops`"),
    is_lost=(pl.Boolean, "it launched a kernel or a graph that the trace does not have"),
)
RANGES = Layout(Layout(range_id=(ID, "its row")), _NESTED, named.RANGE_TRAITS.only("kind"), _PLACE.only("step"))
MODULE_CALLS = Layout(
    Layout(module_call_id=(ID, "its row")),
    _NESTED,
    _PLACE,
    is_compiled=(pl.Boolean, "no call, but a stretch of compiled code whose kernels come from the module"),
    op_id=(ID, "for an outermost call, the op that wholly encloses it, as a backward node does a rerun"),
)
FRAMES = Layout(Layout(frame_id=(ID, "its row")), _NESTED, _PLACE.only("step"))
SOURCE_PLACE = Layout(
    _CONTEXT.only("line"),
    file=(pl.String, "its file; this and the next two are null unless `capture` recorded the line"),
    line_number=(pl.Int64, "its number"),
    function=(pl.String, "the function that it is in"),
)
LINES = Layout(_NESTED, SOURCE_PLACE, _PLACE.only("step"))
COMPILER_SPANS = Layout(_NESTED, named.RANGE_TRAITS.only("compiler_kind"), _PLACE.only("step"))
RERUNS = Layout(
    node_id=(ID, "the backward node in which checkpointing reran forward ops, in `ops`"),
    start=(TIME, "when the first of them began"),
    end=(TIME, "when the last ended"),
)
LAUNCHES = Layout(
    named.GPU_EVENTS,
    _PLACE,
    _CONTEXT.only("line"),
    Layout(**{"class": (named.CLASS, "the kind of work")}),
    purpose=(named.PURPOSE, "what it does in a layer; null for nothing that we know"),
    part=(named.PART, "the part of the model that it belongs to"),
    iteration=(ID, "the run of a generating model over its batch, in `iterations`"),
    is_cache_op=(pl.Boolean, "its op takes new keys, new values and the paged cache that they go to"),
    exchange_id=(ID, "for communication, the run of a collective that it belongs to, in `exchanges`"),
    is_steady=(pl.Boolean, "it is in a step, and not on a stray device"),
    call_id=(ID, "its launch, in `calls`; null if that was not recorded"),
    launch_start=(TIME, "when that call began"),
    launch_end=(TIME, "when it ended"),
    graph=(pl.Boolean, "replayed from a graph, so `op_id` is not the op that made it"),
    has_reference=(pl.Boolean, "replayed, and a reference trace gave it its op, shapes, module and phase"),
    reference_op_id=(ID, "that op, in `reference_ops`"),
    compiler_kind=(named.COMPILER_KIND, "the innermost stage of a compiled function's call around its launch"),
    has_own_module=(pl.Boolean, "it has a module, and not just the one around a compiled function or a graph"),
    is_across_modules=(pl.Boolean, "a compiled kernel that serves other modules too; null if origins are unknown"),
    op_id=(ID, "the innermost op around its launch, in `ops`"),
    op=(pl.String, "the name of its op in a reference trace, or else of that one"),
    inputs_id=(ID, "that op's arguments, in `inputs`"),
    origin_time=(TIME, "in backward, when the forward op that made its node began"),
    range_id=(ID, "the innermost range that answers for it, in `ranges`"),
    origin_range_id=(ID, "in backward, the innermost range around that forward op"),
    waiting_range_id=(ID, "in backward, the innermost range on the thread that waits for it"),
    frame_id=(ID, "the frame that answers for it, in `frames`"),
)
RANGE_LINKS = ("range_id", "origin_range_id", "waiting_range_id")  # a launch counts toward the ranges around each
GROUPS = Layout(
    name=(pl.String, "torch's name for the process group"),
    description=(pl.String, "what the job calls it, such as mesh_tp"),
    size=(pl.Int64, "its ranks"),
    members=(pl.String, "which those are, as `members_text` writes them"),
    is_inferred=(pl.Boolean, "no record names it, and it is the one of the job's groups that fits"),
    role=(GROUP_ROLE, "the kind of parallelism that it serves"),
    role_source=(pl.String, "its description, or inferred from its use"),
)
_CARRIED = Layout(
    exchange_id=(ID, "the exchange, in `exchanges`"),
    collective=(pl.String, "its name: from its record, its range, its op or else its kernel"),
    collective_kind=(named.COLLECTIVE_KIND, "how its data crosses the links"),
    operation=(OPERATION, "what it does, however that is spelt"),
    bytes=(pl.Int64, "the larger of its input and output"),
)
EXCHANGES = Layout(
    _CARRIED,
    _PLACE.only("step", "phase", "module_id"),
    trace.GPU_EVENTS.only("start", "end", "dur"),
    trace.COLLECTIVES.only("group_sequence"),
    group_id=(ID, "its process group, in `groups`"),
    issued=(TIME, "when the host asked for it"),
    thread=(pl.UInt32, "the host thread that did"),
    is_on_host=(pl.Boolean, "it runs on the CPU"),
    own_thread=(pl.UInt32, "the thread on which it then runs"),
)
MESSAGES = Layout(_CARRIED, peer=(pl.Int64, "the rank at the other end of a send or receive"))
STALLS = Layout(
    trace.SPANS.only("start", "end"),
    _CONTEXT,
    named.RANGE_TRAITS.only("is_in_main_process"),
    cause=(STALL_CAUSE, "what the host was doing"),
    what=(pl.String, "the name of the call, range or frame that shows it"),
    call_kind=(named.CALL_KIND, "the kind of that call"),
)
_IN_OP = Layout(_CONTEXT, _PLACE.only("layer_id"), CALLS.only("op_id"))
MEMORY = Layout(trace.MEMORY, _IN_OP)
FAILED_ALLOCATIONS = Layout(trace.FAILED_ALLOCATIONS, _IN_OP)


class Linked(Struct, frozen=True, eq=False, weakref=True):
    header: Header
    notices: list[Notice]
    workload: str  # training, inference, serving or graph_capture
    engine: str | None  # the serving engine
    iteration_source: str | None
    step_source: str | None  # None if the whole trace counts as one step
    has_unfinished_step: bool  # the last step never ended
    stray_devices: list[int]  # GPUs with next to none of the work
    has_shapes: bool
    recorded_frames: int  # Python calls in the trace; `frames` leaves out those that are plumbing
    wants_graphs: bool  # torch.compile was asked for CUDA graphs, as far as the trace shows
    module_source: str | None
    layer_source: str | None
    no_layers_reason: str | None
    names: pl.Series  # each distinct name once
    labels: pl.Series  # the same, as a flame graph shows them
    inputs: pl.Series  # each distinct `Inputs` once, as JSON
    steps: Annotated[pl.DataFrame, STEPS]
    iterations: Annotated[pl.DataFrame, ITERATIONS]
    unrecorded: Annotated[pl.DataFrame, trace.SPANS.only("start", "end")]  # GPU work ran that the file lacks
    modules: Annotated[pl.DataFrame, MODULES]
    layers: Annotated[pl.DataFrame, LAYERS]
    ops: Annotated[pl.DataFrame, OPS]
    reference_ops: Annotated[pl.DataFrame, OPS]  # those of replayed kernels: a copy for each replay, with no host time
    calls: Annotated[pl.DataFrame, CALLS]
    ranges: Annotated[pl.DataFrame, RANGES]  # those that are neither steps nor modules
    module_calls: Annotated[pl.DataFrame, MODULE_CALLS]
    frames: Annotated[pl.DataFrame, FRAMES]  # the call stack: Python functions, or else modules and ranges
    lines: Annotated[pl.DataFrame, LINES]  # when the user's own code ran
    compiler_spans: Annotated[pl.DataFrame, COMPILER_SPANS]
    reruns: Annotated[pl.DataFrame, RERUNS]
    launches: Annotated[pl.DataFrame, LAUNCHES]  # GPU events, in launch order
    exchanges: Annotated[pl.DataFrame, EXCHANGES]  # each run of a collective
    messages: Annotated[pl.DataFrame, MESSAGES]  # what they carry: one each, or several where calls were coalesced
    groups: Annotated[pl.DataFrame, GROUPS]
    syncs: Annotated[pl.DataFrame, Layout(trace.SYNCS, named.SYNC_TRAITS)]
    stalls: Annotated[pl.DataFrame, STALLS]  # stretches in which the host can leave the GPU waiting
    memory: Annotated[pl.DataFrame, MEMORY]  # in order of time
    out_of_memory: Annotated[pl.DataFrame, FAILED_ALLOCATIONS]
    census: Annotated[pl.DataFrame, trace.CENSUS]
    collectives: Annotated[pl.DataFrame, trace.COLLECTIVES]
    compiled_kernels: Annotated[pl.DataFrame, trace.COMPILED_KERNELS]

    @property
    def has_stacks(self) -> bool:
        return self.recorded_frames > 0

    @property
    def has_exact_lines(self) -> bool:
        return self.lines["line_number"].count() > 0

    @property
    def has_ops(self) -> bool:
        return self.ops.height + self.reference_ops.height > 0

    @property
    def is_huge(self) -> bool:
        """Then doing two things at a time costs more memory than the time is worth."""
        return self.ops.height > _MOST_OPS_SIDE_BY_SIDE or self.launches.height > _MOST_LAUNCHES_SIDE_BY_SIDE

    def name(self) -> pl.Expr:
        return look_up(self.names, "name_id")

    def module(self, column: str = "module") -> pl.Expr:
        return look_up(self.modules[column], "module_id")

    def layer(self) -> list[pl.Expr]:
        return [look_up(self.layers[column], "layer_id") for column in ("stack", "layer")]
