"""The linking stage, start to end."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import polars as pl
from msgspec.structs import replace

from analyze.link import host_tables
from analyze.link.classes import op_classes, with_labels
from analyze.link.context import Host, Moments, nest_ops
from analyze.link.devices import stray_devices
from analyze.link.exchanges import collective_calls, find_exchanges
from analyze.link.iterations import Iterations
from analyze.link.launches import join_launches, replay_notices
from analyze.link.layers import find_layers
from analyze.link.layers.result import Layers
from analyze.link.parts import settled_parts
from analyze.link.recorder import without_recorder
from analyze.link.stalls import find_stalls
from analyze.link.steps.slots import place_in_slots
from analyze.link.stops import with_stop
from analyze.link.unrecorded import unrecorded_work
from analyze.link.workload import records_graphs, trains
from analyze.model.forest import Forest
from analyze.model.indices import exists, is_marked, nullable, take
from analyze.model.inputs import Inputs
from analyze.model.intervals import Intervals
from analyze.model.layout import ID, compact
from analyze.model.linked import COMPILER_SPANS, FAILED_ALLOCATIONS, FRAMES, LINES, MEMORY, MODULES, OPS, RANGES, Linked
from analyze.model.named import CLASS, NamedTrace
from analyze.model.notices import Notice, notice
from analyze.names.modules import without_category
from analyze.names.rules import ClassRule

if TYPE_CHECKING:
    from analyze.link.graphs.matches import Matches
    from analyze.link.graphs.nodes import Reference


def link(
    trace: NamedTrace,
    rules: list[ClassRule],
    layer_pattern: str | None,
    step_pattern: str | None = None,
    references: Sequence["Reference"] = (),
) -> Linked:
    """`references` explain the kernels that graphs replay."""
    ops = nest_ops(trace.ops)
    trace = replace(without_recorder(trace), ops=ops.spans)  # lets go of the unsorted copy of the largest table
    trace = with_stop(trace)
    calls = trace.calls.with_row_index("call_id")
    launches, calls, launch_notices = join_launches(trace.gpu, calls, trace.processes)
    matches = _matches(trace, launches, references, rules)
    trace = matches.trace if matches else trace
    host = Host(trace, ops, launches, step_pattern, matches.tree if matches else {})
    launched, compiled = host.launched, host_tables.compiler_spans(trace)
    launches = compact(_with_context(host, launches, launched, compiled))
    if matches:
        launches = matches.given_to(launches, host.modules.table)
    collectives = collective_calls(trace)
    collective_call = collectives.at(launched.thread, launched.time) if collectives else pl.lit(None, ID)
    launches = with_labels(launches.with_columns(collective_call=collective_call), rules)

    strays, stray_notices = stray_devices(trace.gpu)
    unrecorded = unrecorded_work(trace, launches)
    slots, step = place_in_slots(host.steps, launches, calls, strays, unrecorded)
    launches = launches.with_columns(step=step, is_steady=pl.lit(step).is_not_null() & ~pl.col("device").is_in(strays))
    layers = find_layers(host, launches, matches, rules, layer_pattern)
    launches = launches.with_columns(layer_id=nullable(layers.of_launches))
    workload, launches, iterations = _with_workload(host, launches, layers, unrecorded)
    launches = _without_buckets_places(host, launches, launched)
    exchanges = find_exchanges(host, collectives, launches, workload)
    launches = launches.with_columns(exchanges.of_launches)
    graph_notices = [*replay_notices(launches), *(matches.notices if matches else ())]
    notices = [*trace.notices, *launch_notices, *graph_notices, *host.steps.notices, *_unfinished(host)]
    notices += [*stray_notices, *iterations.notices]

    ranges, frames = host_tables.own_ranges(trace), host_tables.call_stack(trace)
    classes = pl.lit(None, CLASS) if launches.height else op_classes(trace.ops, trace.names, rules)
    with ThreadPoolExecutor(1) as helper:  # polars and numpy release the GIL, so the halves overlap
        op_table = helper.submit(host_tables.op_table, host, layers, frames, classes)
        return Linked(
            header=replace(trace.header, compiler=replace(trace.header.compiler, runs={}, captures={})),
            notices=[*notices, *_absences(trace, launches, layers, layer_pattern)],
            workload=workload,
            engine=iterations.engine,
            iteration_source=iterations.source,
            step_source=host.steps.source,
            has_unfinished_step=trace.has_unfinished_step,
            stray_devices=strays,
            has_shapes=any(any(Inputs.from_json(text).dims) for text in trace.inputs),
            recorded_frames=trace.frames.height,
            wants_graphs=trace.header.compiler.wants_graphs or bool(trace.frames["manages_graphs"].any()),
            module_source=host.modules.source or (matches.module_source if matches else None),
            layer_source=layers.source,
            no_layers_reason=layers.why_none,
            names=trace.names,
            labels=without_category(trace.names),
            inputs=trace.inputs,
            steps=slots,
            iterations=iterations.table,
            unrecorded=unrecorded.frame(),
            modules=MODULES.select(host.modules.table),
            layers=layers.table,
            calls=host_tables.call_table(host, calls),
            ranges=host_tables.span_table(host, ranges, RANGES, "range_id"),
            module_calls=host_tables.module_call_table(host, layers),
            frames=host_tables.span_table(host, frames, FRAMES, "frame_id"),
            lines=host_tables.span_table(host, host.own_code, LINES),
            compiler_spans=host_tables.span_table(host, compiled, COMPILER_SPANS),
            reference_ops=matches.op_table(launches) if matches else OPS.from_rows([]),
            reruns=host_tables.rerun_table(host),
            launches=compact(host_tables.launch_table(host, launches, ranges, frames)),
            exchanges=exchanges.table,
            messages=exchanges.messages,
            groups=exchanges.groups,
            syncs=trace.syncs,
            stalls=find_stalls(host, launches, iterations.no_requests),
            memory=host_tables.memory_table(host, layers, trace.memory, MEMORY),
            out_of_memory=host_tables.memory_table(host, layers, trace.out_of_memory, FAILED_ALLOCATIONS),
            census=trace.census,
            collectives=trace.collectives,
            compiled_kernels=trace.compiled_kernels,
            ops=op_table.result(),
        )


def _matches(
    trace: NamedTrace, launches: pl.DataFrame, references: Sequence["Reference"], rules: list[ClassRule]
) -> "Matches | None":
    if not references or not launches["graph"].any():
        return None
    from analyze.link.graphs.matches import match_graphs  # most traces have no use for it

    return match_graphs(trace, launches, list(references), rules)


def _with_context(host: Host, launches: pl.DataFrame, launched: Moments, compiled: Forest) -> pl.DataFrame:
    op_id, origins = nullable(launched.op), host.modules.origins
    if origins and origins.calls.is_empty():  # the code was compiled before capture looked, or there was no model
        origins = None
    span = nullable(compiled.innermost(launched.thread, launched.time))
    is_across = pl.Series(is_marked(origins.is_across_modules, launched.op)) if origins else pl.lit(None, pl.Boolean)
    # Without origins, a compiled kernel has only the module around its function, as a replayed one has.
    is_hidden = pl.col("graph") | (span.is_not_null() if origins is None else False)
    return launches.hstack(host.place(launched)).with_columns(
        op_id=op_id,
        op=host.op_name(launched.op),
        outer_op=host.op_name(host.outer_op(launched.op)),
        inputs_id=host.ops.spans["inputs_id"][op_id],
        line=host.line(launched),
        compiler_span=span,
        compiler_kind=compiled.spans["compiler_kind"][span],
        is_across_modules=is_across,
        has_reference=False,
        has_own_module=pl.col("module_id").is_not_null() & ~is_hidden,
        reference_op_id=pl.lit(None, ID),
        origin_time=pl.when(pl.Series(exists(launched.origin_time))).then(pl.Series(launched.origin_time)),
    )


def _with_workload(
    host: Host, launches: pl.DataFrame, layers: Layers, unrecorded: Intervals
) -> tuple[str, pl.DataFrame, Iterations]:
    """The launches get their `part` and `iteration`."""
    is_training = trains(host, launches) or _died_before_backward(host.trace)
    launches = launches.with_columns(settled_parts(launches, host.modules.table, is_training))
    iterations = Iterations.none(launches)
    if records_graphs(host.trace.calls):
        workload = "graph_capture"
    elif is_training:
        workload = "training"
    else:
        from analyze.link.iterations.find import find_iterations

        iterations = find_iterations(host, launches, layers.table, unrecorded)
        workload = "serving" if iterations.is_serving else "inference"
    return workload, launches.with_columns(iteration=iterations.of_launches), iterations


def _without_buckets_places(host: Host, launches: pl.DataFrame, launched: Moments) -> pl.DataFrame:
    """A gradient bucket's all-reduce serves many modules, not the one whose gradient filled it."""
    stores_gradient = is_marked(host.autograd.stores_gradient, take(host.autograd.node, launched.op))
    has_place = pl.Series(~stores_gradient) | (launches["class"] != "communication")
    return launches.with_columns(pl.when(has_place).then(pl.col("module_id", "layer_id")))


def _unfinished(host: Host) -> list[Notice]:
    """After whole steps, a loop that simply ran out leaves such a range too, and that is no fault."""
    trace = host.trace
    if (
        trace.has_unfinished_step
        and not _died_before_window(trace)
        and (trace.header.stopped_by or host.steps.source is None)
    ):
        return [notice("partial_step", "The last step never ended.")]
    return []


def _died_before_backward(trace: NamedTrace) -> bool:
    """Of memory, in a job that has an optimizer or was building autograd's graph."""
    header = trace.header
    return header.ran_out_of_memory and bool(header.memory.optimizers or (trace.ops["sequence"] >= 0).any())


def _died_before_window(trace: NamedTrace) -> bool:
    """The file is then only capture's record of the memory, and lacks nothing."""
    return trace.header.failed_request is not None and trace.ops.is_empty()


def _absences(trace: NamedTrace, launches: pl.DataFrame, layers: Layers, layer_pattern: str | None) -> list[Notice]:
    notices: list[Notice] = []
    if _died_before_window(trace):
        return notices
    if trace.gpu.is_empty():
        notices.append(notice("no_gpu_events", "The trace has no GPU work."))
    if trace.ops.is_empty() and not launches["has_reference"].any():
        notices.append(notice("no_host_ops", "The trace has no host ops."))
    if layer_pattern is not None and layers.source is None:
        notices.append(notice("no_layer_match", "No range matches --layer-pattern with a number in its first group."))
    return notices
