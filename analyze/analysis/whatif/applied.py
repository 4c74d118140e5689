"""What `--fix` and `--apply` ask for."""

from math import prod
from typing import NamedTuple

from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.compiling import compile_model, graphs_of_eager_code
from analyze.analysis.findings.finding import Finding, findings_of
from analyze.analysis.findings.obstacles import why_no_graphs, why_not_compiled
from analyze.analysis.findings.resizing import (
    batch_times,
    head_run_again,
    is_timed,
    layers_run_again,
    micro_batch_times,
    reruns_of,
)
from analyze.analysis.forecast.precision import tf32
from analyze.analysis.memory import changes
from analyze.analysis.memory.changes import MemoryChange
from analyze.analysis.memory.outlook import outlook_of
from analyze.analysis.memory.roles import classes_of
from analyze.analysis.metrics.throughput import throughput_of
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.work import StepWork
from analyze.known.actions import effect_of
from analyze.model.wishes import FACTORS, Applied, Wishes
from analyze.model.words import counted, sentences

# Of those in one group, the plan offers none that would undo or repeat another.
_RIVALS = (
    {"checkpointing", "no_checkpointing"},
    set(FACTORS),
    {"packing", "group_by_length"},
)


class Asked(NamedTuple):
    """One change that `whatif` is asked for."""

    what: str
    action: Action
    effect: str
    why_idle: str  # to be said if it touches nothing
    hides_peak: bool = False  # it changes the peak, and the trace does not show by how much


def only(change: Change, name: str = "", memory: MemoryChange | None = None) -> Action:
    """An action that no one advises."""
    return Action(name, Advice(""), change, memory=memory)


def asked_actions(work: StepWork, wishes: Wishes) -> tuple[list[Asked], dict[str, Finding]]:
    """Those of `--fix` and `--apply`, and the findings that are left for a plan."""
    findings, named = dict(findings_of(work.scope)), {wish.action for wish in wishes.actions}
    fixes = [_fix(code, findings.pop(code, None)) for code in dict.fromkeys(wishes.fixes)]
    # What is asked for by name takes the place of a fix that would do it again.
    asked = [item for item in fixes if item.action.name not in named]
    asked += [_applied(work, wish) for wish in _once_each(wishes.actions)]
    done = {item.action.name for item in asked if item.action.spelling}
    done = done.union(*(group for group in _RIVALS if group & done))
    return asked, {code: found for code, found in findings.items() if found.action.name not in done}


def _fix(code: str, finding: Finding | None) -> Asked:
    """Only the rule says whether the trace has the fault. A fix can be for latency, or have nothing to replay."""
    if finding is None:
        return Asked(f"--fix {code}", only(Change()), "", "The trace does not have that fault.")
    why_idle = f"The trace has this: {finding.title()}. But its fix takes no work out of the replayed step."
    return Asked(f"--fix {code}", finding.action, f"Fixes this: {finding.title()}.", why_idle)


def _once_each(wishes: tuple[Applied, ...]) -> list[Applied]:
    """Factors multiply. Of any other action that is named twice, the last counts."""
    return [
        Applied(name, prod(one.amount or 1 for one in wishes if one.action == name)) if name in FACTORS else wish
        for name, wish in {wish.action: wish for wish in wishes}.items()
    ]


def _applied(work: StepWork, wish: Applied) -> Asked:
    rules = {
        "batch_factor": _batch_factor,
        "micro_batch_factor": _micro_batch_factor,
        "checkpointing": _checkpointing,
        "no_checkpointing": _no_checkpointing,
        "chunked_loss": _chunked_loss,
    }
    return rules.get(wish.action, _as_advised)(work, wish)


def _as_advised(work: StepWork, wish: Applied) -> Asked:
    """Its rule finds it wherever it applies, however little it would gain."""
    (effect, why_idle), scope = effect_of(wish.action), work.scope
    action = next((one.action for one in findings_of(scope).values() if one.action.name == wish.action), None)
    if not is_timed(work):
        hides_peak = action is None and wish.action in ("autocast", "compile")
        return Asked(str(wish), action or only(Change(), wish.action), effect, why_idle, hides_peak)
    if wish.action == "tf32" and action:  # the switch also reaches GEMMs that another cause has claimed
        action = action._replace(edits=(tf32(scope, work.all_launches),))
    if wish.action == "compile" and scope.has_gpu:
        action, obstacle = compile_model(work), why_not_compiled(work)
        action = action._replace(is_upper_bound=bool(obstacle))
        effect = sentences(effect, obstacle and f"It will do less, since {obstacle}.")
    if wish.action == "cuda_graphs" and action is None and scope.has_gpu and scope.workload.has_like_steps:
        obstacle = why_no_graphs(work)
        action = None if obstacle else graphs_of_eager_code(work)
        why_idle = f"No graph can replay the step: {obstacle}." if obstacle else why_idle
    if wish.action == "cuda_graphs" and action and len(action.edits) > 1:
        effect = sentences(effect, "This job can have them only from torch.compile, so the model is compiled too.")
    return Asked(str(wish), action or only(Change(), wish.action), effect, why_idle)


def _batch_factor(work: StepWork, wish: Applied) -> Asked:
    effect = f"Each step takes {wish.amount:g} times the samples, so compare throughput, not the step."
    return Asked(str(wish), batch_times(work, wish.amount or 1), effect, "No GPU work.")


def _micro_batch_factor(work: StepWork, wish: Applied) -> Asked:
    effect = f"Each pass takes {wish.amount:g} times the samples, and a step as many as before."
    factor, passes = wish.amount or 1, throughput_of(work.scope).passes
    if is_timed(work) and factor > passes:
        why_idle = f"An update has only {counted(round(passes, 1), 'pass', 'passes')} to merge. Use batch_factor."
        return Asked(str(wish), only(Change(), wish.action), effect, why_idle)
    return Asked(str(wish), micro_batch_times(work, factor), effect, "No GPU work.")


def _layers_in(work: StepWork, phase: str) -> list[int]:
    return sorted(work.launches.filter(phase=phase)["layer_id"].drop_nulls().unique())


def _checkpointing(work: StepWork, wish: Applied) -> Asked:
    outlook = outlook_of(work.scope)
    shown = outlook.layers_to_checkpoint() if outlook else []
    plain = sorted(set(_layers_in(work, "backward")) - set(_layers_in(work, "recompute"))) if is_timed(work) else shown
    layers = plain[: int(wish.amount or len(plain))]
    has_layers = bool(plain or _layers_in(work, "recompute"))
    why_idle = "Every layer is checkpointed already."
    if not work.scope.workload.trains:
        why_idle = "The job has no backward pass."
    elif not has_layers:
        why_idle = "The trace shows no layers: name them with --layer-pattern."
    effect = f"Backward runs the forward of {counted(len(layers), 'layer')} again."
    # Compiled code allocates between its kernels, where no layer shows.
    is_hidden = outlook is not None and work.scope.workload.trains and not (has_layers and set(layers) <= set(shown))
    change = layers_run_again(work, layers) if is_timed(work) else Change()
    return Asked(str(wish), only(change, wish.action, changes.checkpointed(layers)), effect, why_idle, is_hidden)


def _no_checkpointing(work: StepWork, wish: Applied) -> Asked:
    if not is_timed(work):
        why_idle = "No rerun was traced, so what it would keep is unknown."
        return Asked(str(wish), only(Change(), wish.action, changes.not_checkpointed()), why_idle, why_idle, True)
    layers = None if wish.amount is None else _layers_in(work, "recompute")[-int(wish.amount) :]
    which = "all" if layers is None else f"the last {counted(len(layers), 'layer')}"
    effect = f"Forward keeps the activations of {which} that backward made again."
    _, change = reruns_of(work, layers)
    return Asked(
        str(wish), only(change, wish.action, changes.not_checkpointed(layers)), effect, "Nothing is checkpointed."
    )


def _chunked_loss(work: StepWork, wish: Applied) -> Asked:
    runs_again = classes_of(work.scope) is not None and work.scope.workload.trains and is_timed(work)
    change = head_run_again(work) if runs_again else Change()
    effect = f"The head and the loss take the tokens in {changes.LOSS_CHUNKS} chunks."
    return Asked(
        str(wish), only(change, wish.action, changes.chunked_loss), effect, "The trace shows no loss over a vocabulary."
    )
