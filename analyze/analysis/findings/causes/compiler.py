"""Code under torch.compile."""

import polars as pl

from analyze.analysis.common import IS_KERNEL, LEAST_SHARE
from analyze.analysis.compiled_code import compiled_code
from analyze.analysis.findings.actions import Action, Advice, cuda_graphs
from analyze.analysis.findings.finding import ON_GPU, OWN_CODE, Found, Jobs, cause
from analyze.analysis.findings.patterns import is_made_in
from analyze.analysis.findings.proofs import ON_HOST, Proof, among, in_host_ops, in_kernels, in_ops
from analyze.analysis.findings.wording import since
from analyze.analysis.replay.changes import on_gpu, on_host
from analyze.analysis.replay.work import StepWork
from analyze.model import fitted
from analyze.model.intervals import Intervals

_COMPILED: Jobs = (*ON_GPU, lambda scope: bool(compiled_code(scope)))
_FUSABLE = ("elementwise", "memory", "reduction", "normalisation")
_TORCH_SAID = '[ torch said "{reason}" and "{next_reason}".| torch said "{reason}".]'  # more would bury the advice


def _reasons(reasons: list[str]) -> dict[str, str | None]:
    return dict(zip(("reason", "next_reason"), [*reasons, None, None], strict=False))


@cause(
    170,
    "torch.compile works again after the first step",
    "It [compiles {compiled:time} and records {recorded:CUDA graph}|compiles {compiled:time}|records "
    "{recorded:CUDA graph}] in {steps:later step}, for {host_ns} in all." + _TORCH_SAID,
    jobs=_COMPILED,
)
def recompilation(work: StepWork) -> Found | None:
    again = compiled_code(work.scope).recompilations
    if again.is_empty():
        return None
    spans, compiled = Intervals.of(again), again.filter(compiler_kind="compilation").height
    advice = Advice(
        "Run with TORCH_LOGS=recompiles to see which guard fails. Pad batches to a few fixed shapes, or mark the sizes "
        "that vary with torch._dynamo.mark_dynamic; pass changing numbers[{trains}, such as a learning rate,] as "
        "tensors. If it happens only once, record later."
    )
    evidence = {
        "compiled": compiled or None,
        "recorded": again.height - compiled or None,
        "steps": again["step"].n_unique(),
        "host_ns": spans.length,
    } | _reasons(work.scope.linked.header.compiler.recompile_reasons)
    launches = work.launched_in(spans)
    action = Action("compile_once", advice, on_host(spans, 0) + on_gpu(launches, 0, 0))
    return Found(evidence, [Proof("steps", ("wall_us", "host_us"), among(again, "step"))], action, launches)


@cause(
    180,
    "Compiled code is not replayed as a CUDA graph",
    "[{were_asked_for}CUDA graphs were asked for|Other compiled code is replayed], but each step runs "
    "{runs:compiled graph} as {launches:separate launch/separate launches}." + _TORCH_SAID,
    jobs=_COMPILED + OWN_CODE,
)
def graphs_not_replayed(work: StepWork) -> Found | None:
    linked, runs = work.scope.linked, compiled_code(work.scope).unreplayed_runs
    if runs.is_empty():
        return None
    launches = work.launched_in(Intervals.of(runs))
    advice = Advice(
        'Look for "skipping cudagraphs" in the log, with TORCH_LOGS=cudagraphs,perf_hints. Keep CPU tensors out of '
        "the compiled function, and change its inputs in place only outside it; in inference, mark one such as a KV "
        "cache with torch._dynamo.mark_static_address. Between steps without backward, call "
        "torch.compiler.cudagraph_mark_step_begin()."
    )
    # The job has accepted what graphs demand already, so any saving is worth having.
    action = cuda_graphs(advice, Intervals.of(runs) - work.pauses, launches)._replace(least_share=LEAST_SHARE)
    evidence = {"were_asked_for": linked.wants_graphs, "runs": work.count(runs), "launches": work.count(launches)}
    reasons = _reasons(linked.header.compiler.graph_skip_reasons)
    return Found(evidence | reasons, [in_kernels(launches)], action, launches)


@cause(
    190,
    "Graph breaks split the compiled code",
    "It breaks {breaks:time} a step.[ The eager code there takes {gpu_ns} in {launches:kernel}, {place}."
    "|{has_eager} The eager code there takes {gpu_ns} in {launches:kernel}.]" + _TORCH_SAID,
    jobs=_COMPILED + OWN_CODE,
)
def graph_break(work: StepWork) -> Found | None:
    code = compiled_code(work.scope)
    if (resumed := code.rows(code.is_resumed)).is_empty():
        return None
    has_marks = code.is_generated_code.any()  # without them, generated code looks like eager code
    calls = code.time(code.is_broken_call)
    between = calls - code.time(code.is_generated_code) if has_marks else code.time(code.is_kind("guards")) & calls
    # A compiled graph's backward was made by the wrapper around it, which is no eager op.
    is_eager = IS_KERNEL, ~pl.col("is_triton_kernel"), ~pl.col("graph"), pl.col("compiler_kind").ne_missing("graph")
    launches = work.launches.filter(is_eager)
    eager, left = launches.filter(is_made_in(between, launches)), fitted.FUSED_ACROSS_BREAK
    advice = Advice(
        "Run with TORCH_LOGS=graph_breaks, or compile with fullgraph=True, to see each one. Move printing, .item() and "
        "branches on a tensor's value out of the model, and wrap other libraries' kernels as custom ops."
    )
    change = on_host(between - work.pauses, 0) + on_gpu(eager.filter(pl.col("class").is_in(_FUSABLE)), left, left)
    action = Action("remove_graph_breaks", advice, change, is_upper_bound=True)  # some breaks and wrappers remain
    evidence = work.load(eager) | {"breaks": work.count(resumed), "has_eager": eager.height > 0}
    reasons = _reasons(work.scope.linked.header.compiler.break_reasons)
    return Found(evidence | reasons, [in_ops(work.scope, eager), ON_HOST], action, eager)


@cause(
    200,
    "Guards and wrappers of compiled code hold the host up",
    "{calls:call} a step of compiled functions: checking guards takes {guards_ns} and their wrappers {wrappers_ns}.",
    jobs=_COMPILED + OWN_CODE,
)
def compile_overhead(work: StepWork) -> Found | None:
    code = compiled_code(work.scope)
    if (calls := code.rows(code.is_whole_call)).is_empty():
        return None
    has_many, can_skip = calls.height > work.scope.steps, since(work.scope, 2, 6)
    if not (has_many or can_skip):
        return None
    guards = code.time(code.is_kind("guards"))
    wrappers = code.time(code.is_unbroken_call | code.is_kind("graph")) - code.time(code.is_generated_code)
    wrappers -= code.time(code.is_kind("compilation")) | guards
    is_overhead = code.is_kind("guards") | code.is_unbroken_call | code.is_kind("graph") & ~code.is_generated_code
    advice = Advice(
        "[{has_many}Compile one large region in place of many small ones.][ Once no new shape can come, skip most "
        "guards with torch.compiler.set_stance(skip_guard_eval_unsafe=True){can_skip}.]",
        has_many=has_many,
        can_skip=can_skip,
    )
    # One call a step remains, however large the region.
    change = on_host(guards, 0) + on_host(wrappers, min(work.scope.steps / calls.height, 1))
    action = Action("compile_one_region", advice, change, is_upper_bound=True)
    times = {"guards_ns": work.host_per_step(guards), "wrappers_ns": work.host_per_step(wrappers)}
    proofs = [in_host_ops(work.scope, code.rows(is_overhead)), ON_HOST]
    return Found(times | {"calls": work.count(calls)}, proofs, action)
