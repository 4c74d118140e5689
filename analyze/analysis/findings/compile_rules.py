"""Findings about code under torch.compile."""

import polars as pl

from analyze.analysis.common import IS_KERNEL, total
from analyze.analysis.findings import versions
from analyze.analysis.findings.evidence import Evidence, Finding, made_in
from analyze.analysis.findings.launch_rules import GRAPH_GAP, GRAPH_HOST
from analyze.analysis.findings.proofs import ON_HOST, Proof, among, in_host_ops, in_kernels, in_ops
from analyze.analysis.replay.changes import on_gpu, on_host
from analyze.model.intervals import Intervals
from analyze.model.words import counted, duration, sentences

_FUSED = 0.5  # of eager elementwise time is left: a cautious rule of thumb, as for other chains
_FUSABLE = ("elementwise", "memory", "reduction", "normalisation")
_REASONS_SHOWN = 2  # more would bury the advice


def graph_break(evidence: Evidence) -> Finding | None:
    code = evidence.compiled
    if not code or code.rows(code.is_resumed).is_empty():
        return None
    has_marks = code.is_generated_code.any()  # without them, generated code cannot be told from eager code
    calls = code.time(code.is_broken_call)
    between = calls - code.time(code.is_generated_code) if has_marks else code.time(code.is_kind("guards")) & calls
    launches = evidence.launches.filter(IS_KERNEL, ~pl.col("is_triton_kernel"), ~pl.col("graph"))
    # A compiled graph's backward was made by the wrapper around it, which is no eager op.
    is_eager = made_in(between, launches) & launches["compiler_kind"].ne_missing("graph").to_numpy()
    eager = launches.filter(is_eager)
    fusable = eager.filter(pl.col("class").is_in(_FUSABLE))
    work = f"The eager code there takes {evidence.per_step(total(eager))} in {evidence.count(eager, 'kernel')}"
    return Finding(
        title="Graph breaks split the compiled code",
        evidence=sentences(
            f"It breaks {evidence.count(code.rows(code.is_resumed), 'time')} a step.",
            f"{work}{evidence.mostly(eager)}." if eager.height else None,
            _reasons(evidence.scope.linked.header.compiler.break_reasons),
        ),
        fix="Run with TORCH_LOGS=graph_breaks, or compile with fullgraph=True, to see each one. Move printing, "
        ".item() and branches on a tensor's value out of the model, and wrap other libraries' kernels as custom ops.",
        proofs=[in_ops(evidence.scope, eager), ON_HOST],
        change=on_host(between - evidence.pauses, 0) + on_gpu(fusable, _FUSED, _FUSED),
        is_upper_bound=True,  # not every break can be mended, and some wrappers remain
    )


def recompilation(evidence: Evidence) -> Finding | None:
    again = evidence.recompilations
    if again.is_empty():
        return None
    compiled = again.filter(pl.col("compiler_kind") == "compilation").height
    events = [
        f"compiles {counted(compiled, 'time')}" if compiled else None,
        f"records {counted(again.height - compiled, 'CUDA graph')}" if again.height > compiled else None,
    ]
    spans = Intervals.of(again)
    return Finding(
        title="torch.compile works again after the first step",
        evidence=sentences(
            f"It {' and '.join(filter(None, events))} in {counted(again['step'].n_unique(), 'later step')}, "
            f"for {duration(spans.length / 1000)} in all.",
            _reasons(evidence.scope.linked.header.compiler.recompile_reasons),
        ),
        fix="Run with TORCH_LOGS=recompiles to see which guard fails. Pad batches to a few fixed shapes, or mark the "
        "sizes that vary with torch._dynamo.mark_dynamic; pass changing numbers"
        f"{', such as a learning rate,' if evidence.trains else ''} as tensors. "
        "If it happens only once, record later.",
        proofs=[Proof("steps", ("wall_us", "host_us"), among(again, "step"))],
        change=on_host(spans, 0) + on_gpu(evidence.launched_in(spans), 0, 0),
    )


def compile_overhead(evidence: Evidence) -> Finding | None:
    code = evidence.compiled
    if not code or (calls := code.rows(code.is_whole_call)).is_empty():
        return None
    guards = code.time(code.is_kind("guards"))
    wrappers = code.time(code.is_unbroken_call | code.is_kind("graph")) - code.time(code.is_generated_code)
    wrappers -= code.time(code.is_kind("compilation")) | guards
    is_overhead = code.is_kind("guards") | code.is_unbroken_call | code.is_kind("graph") & ~code.is_generated_code
    # One call a step remains, however large the region.
    left = min(evidence.scope.steps / calls.height, 1)
    stance = "Once no new shape can come, skip most guards with torch.compiler.set_stance(skip_guard_eval_unsafe=True)"
    skipping = versions.offered(evidence.scope.linked.header, versions.SKIPPED_GUARDS, stance)
    return Finding(
        title="Guards and wrappers of compiled code hold the host up",
        evidence=f"{evidence.count(calls, 'call')} a step of compiled functions: checking guards takes "
        f"{evidence.host_per_step(guards)} and their wrappers {evidence.host_per_step(wrappers)}.",
        fix=sentences("Compile one large region in place of many small ones.", skipping and f"{skipping}."),
        proofs=[in_host_ops(evidence.scope, code.rows(is_overhead)), ON_HOST],
        change=on_host(guards, 0) + on_host(wrappers, left),
        is_upper_bound=True,
    )


def graphs_not_replayed(evidence: Evidence) -> Finding | None:
    runs = evidence.unreplayed_runs
    if runs.is_empty():
        return None
    linked = evidence.scope.linked
    why = "CUDA graphs were asked for" if linked.wants_graphs else "Other compiled code is replayed"
    time = Intervals.of(runs)
    launches = evidence.launched_in(time)
    return Finding(
        title="Compiled code is not replayed as a CUDA graph",
        evidence=sentences(
            f"{why}, but each step runs {evidence.count(runs, 'compiled graph')} as "
            f"{evidence.count(launches, 'separate launch', 'separate launches')}.",
            _reasons(linked.header.compiler.graph_skip_reasons),
        ),
        fix='Look for "skipping cudagraphs" in the log, with TORCH_LOGS=cudagraphs,perf_hints. Keep CPU tensors out of '
        "the compiled function, and change its inputs in place only outside it; in inference, mark one such as a KV "
        "cache with torch._dynamo.mark_static_address. Between steps without backward, call "
        "torch.compiler.cudagraph_mark_step_begin().",
        proofs=[in_kernels(launches)],
        change=on_host(time - evidence.pauses, GRAPH_HOST) + on_gpu(launches, 1, GRAPH_GAP),
    )


def _reasons(reasons: list[str]) -> str | None:
    quoted = [f'"{reason}"' for reason in reasons[:_REASONS_SHOWN]]
    return f"torch said {' and '.join(quoted)}." if quoted else None
