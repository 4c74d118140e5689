"""The actions that compile a model, or replay its eager code as a CUDA graph."""

import polars as pl

from analyze.analysis.common import IS_OPTIMIZER, IS_RERUN
from analyze.analysis.findings.actions import WORTH_A_GRAPH, Action, Advice, Settings, remove_syncs
from analyze.analysis.findings.job import is_mostly_compiled, job_of
from analyze.analysis.findings.obstacles import (
    has_only_reads,
    has_varying_shapes,
    model_branches,
    model_syncs,
    syncs_in_words,
    why_no_graphs,
    why_not_compiled,
)
from analyze.analysis.findings.patterns import expert_loops, is_made_in, optimizer_is_unfused
from analyze.analysis.forecast.compiler import compiling, graph_replay
from analyze.analysis.memory.changes import compiled
from analyze.analysis.replay.changes import Change, without_waits
from analyze.analysis.replay.work import StepWork
from analyze.model.intervals import Intervals

_WORTH_COMPILING = 0.05  # of the step; it costs minutes at each start
_COMPILE = {
    None: "Call torch.compile(model), and compile the loss with it",
    "trainer": "Set torch_compile=True in TrainingArguments",
    "lightning": "Pass torch.compile(model) to trainer.fit",
    "deepspeed": "Call compile() on the engine that deepspeed.initialize returns",
}
_REDUCE_OVERHEAD = {
    None: '[{after_compile}Pass mode="reduce-overhead" to torch.compile|Call torch.compile(model, '
    'mode="reduce-overhead")]',
    "trainer": 'Set torch_compile_mode="reduce-overhead" in TrainingArguments',
}


def compile_model(work: StepWork) -> Action:
    varies = has_varying_shapes(work)
    settings: Settings = _COMPILE if work.scope.workload.trains else {None: "Call torch.compile(model)"}
    advice = Advice("{setting}.", settings, varies=varies)
    if is_mostly_compiled(work):
        advice = Advice(
            "This work is outside the compiled code. Move it in, or compile it too"
            "[{trains}, as is often needed for the loss].",
            varies=varies,
        )
    # After autocast, or the model would be compiled twice.
    return _with_compiling(work, Action("compile", advice, Change(), least_share=_WORTH_COMPILING, follows="autocast"))


def _with_compiling(work: StepWork, action: Action) -> Action:
    edits = (compiling(work.scope), *action.edits)
    includes = tuple(name for name in ("pad_dimensions", "compile") if name != action.name)
    return action._replace(edits=edits, memory=compiled, is_peak_rough=True, includes=includes)


def graphs_of_eager_code(work: StepWork) -> Action:
    """Only a plain loop can be captured whole. Any other job gets its graphs from the compiler."""
    scope, job, syncs = work.scope, job_of(work.scope), model_syncs(work)
    reads, syncs = (syncs, syncs.clear()) if has_only_reads(work) else (syncs.clear(), syncs)
    breaks = max(work.count(syncs), model_branches(scope))
    is_plain = not (job.frameworks or job.scales_gradients or breaks or scope.exchanges.height)
    is_plain &= not work.launches.select(IS_RERUN.any()).item()
    advice = Advice(
        "[{after_compile}{setting}, which replays the model as a CUDA graph.|{is_plain}Replay the whole step as a CUDA "
        "graph, with {capturing}. Or take the shorter way. {setting}.|{setting}, which compiles the model and replays "
        "it as a CUDA graph.][ The graph is split at the model's {syncs}.| The graph is split at the model's "
        "{branches:branch/branches} a step on a tensor's value, as for layer drop; without them it gains more.]"
        "[{outside_plan} The model's {reads} have to go first.]",
        _REDUCE_OVERHEAD,
        capturing="torch.cuda.graph" + " and capturable=True on the optimizer" * scope.workload.trains,
        is_plain=is_plain,
        reads=syncs_in_words(work, reads) if reads.height else None,
        compiles=not is_plain,
        branches=model_branches(scope) or None,
        syncs=syncs_in_words(work, syncs) if syncs.height else None,
    )
    # An unfused optimizer and a loop over experts are causes of their own.
    in_experts = pl.Series(is_made_in(Intervals.of(expert_loops(scope)), work.all_launches))
    left_out = work.all_launches.select("launch", "phase").filter(
        (IS_OPTIMIZER & optimizer_is_unfused(scope)) | in_experts
    )
    replay = graph_replay(scope, left_out, breaks)
    action = Action("cuda_graphs", advice, Change(), least_share=WORTH_A_GRAPH, edits=(replay,), follows="compile")
    if reads.height:
        action = action._replace(change=remove_syncs(work, advice, reads).change, needs="remove_syncs")
    return action if is_plain else _with_compiling(work, action)


def blocked_graphs(work: StepWork) -> tuple[Action, str] | None:
    """For a job that launches its own kernels one by one: a graph as if nothing stood in its way, and what does."""
    scope = work.scope
    if job_of(scope).device != "cuda" or not scope.workload.has_like_steps or work.launches["graph"].any():
        return None
    if not (reason := why_no_graphs(work)):
        return None
    edits = (graph_replay(scope, work.launches.clear(), breaks=0),)
    action = Action("cuda_graphs", Advice(""), without_waits(Intervals.of(model_syncs(work))), edits=edits)
    what = "Compiling the model and " if why_not_compiled(work) and not is_mostly_compiled(work) else ""
    return action, f"{what}CUDA graphs are ruled out: {reason}."
