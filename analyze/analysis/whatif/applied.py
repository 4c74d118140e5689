"""What `--fix` and `--apply` ask for."""

from typing import NamedTuple

from analyze.analysis.findings.finding import Finding, findings_of
from analyze.analysis.findings.resizing import batch_scaled, head_run_again, is_timed, layers_run_again, reruns_of
from analyze.analysis.memory import changes
from analyze.analysis.memory.changes import MemoryChange
from analyze.analysis.memory.outlook import outlook_of
from analyze.analysis.memory.roles import classes_of
from analyze.analysis.replay.changes import Change
from analyze.analysis.replay.work import StepWork
from analyze.model.wishes import Applied, Wishes
from analyze.model.words import counted


class Asked(NamedTuple):
    """One change that `whatif` is asked for."""

    what: str
    change: Change
    effect: str
    why_idle: str  # to be said if it touches nothing
    memory: MemoryChange | None = None
    action: str = ""
    hides_peak: bool = False  # it changes the peak, and the trace does not show by how much


def asked_actions(work: StepWork, wishes: Wishes) -> tuple[list[Asked], dict[str, Finding]]:
    """Those of `--fix` and `--apply`, and the findings that are left for a plan."""
    findings, named = dict(findings_of(work.scope)), {wish.action for wish in wishes.actions}
    fixes = [_fix(code, findings.pop(code, None)) for code in dict.fromkeys(wishes.fixes)]
    # What is asked for by name takes the place of a fix that would do it again.
    asked = [item for item in fixes if item.action not in named]
    asked += [_applied(work, wish) for wish in _once_each(wishes.actions)]
    rivals = _rivals({item.action for item in asked})
    return asked, {code: found for code, found in findings.items() if found.action.name not in rivals}


def _fix(code: str, finding: Finding | None) -> Asked:
    """Only the rule says whether the trace has the fault. A fix can be for latency, or have nothing to replay."""
    if finding is None:
        return Asked(f"--fix {code}", Change(), "", "The trace does not have that fault.")
    why_idle = f"The trace has this: {finding.title()}. But its fix takes no work out of the replayed step."
    action, effect = finding.action, f"Fixes this: {finding.title()}."
    return Asked(f"--fix {code}", action.change or Change(), effect, why_idle, action.memory, action.name)


def _once_each(wishes: tuple[Applied, ...]) -> list[Applied]:
    """Factors of the batch multiply. Of any other action that is named twice, the last counts."""
    others = {wish.action: wish for wish in wishes if wish.action != "batch_factor"}
    return [*others.values(), *(wish for wish in wishes if wish.action == "batch_factor")]


def _rivals(actions: set[str]) -> set[str]:
    """Those that would undo or repeat these, which the plan then leaves out."""
    groups = (
        {"checkpointing", "no_checkpointing"},
        {"batch_factor", "smaller_batch", "larger_batch"},
        {"chunked_loss"},
    )
    return set().union(*(group for group in groups if group & actions))


def _applied(work: StepWork, wish: Applied) -> Asked:
    rules = {
        "batch_factor": _batch_factor,
        "checkpointing": _checkpointing,
        "no_checkpointing": _no_checkpointing,
        "chunked_loss": _chunked_loss,
    }
    return rules[wish.action](work, wish)._replace(action=wish.action)


def _batch_factor(work: StepWork, wish: Applied) -> Asked:
    factor = wish.amount or 1
    effect = f"Each step takes {factor:g} times the samples, so compare throughput, not the step."
    change = batch_scaled(work, factor) if is_timed(work) else Change()
    return Asked(str(wish), change, effect, "No GPU work.", changes.batch_times(factor))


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
    return Asked(str(wish), change, effect, why_idle, changes.checkpointed(layers), hides_peak=is_hidden)


def _no_checkpointing(work: StepWork, wish: Applied) -> Asked:
    if not is_timed(work):
        why_idle = "No rerun was traced, so what it would keep is unknown."
        return Asked(str(wish), Change(), why_idle, why_idle, changes.not_checkpointed(), hides_peak=True)
    layers = None if wish.amount is None else _layers_in(work, "recompute")[-int(wish.amount) :]
    which = "all" if layers is None else f"the last {counted(len(layers), 'layer')}"
    effect = f"Forward keeps the activations of {which} that backward made again."
    _, change = reruns_of(work, layers)
    return Asked(str(wish), change, effect, "Nothing is checkpointed.", changes.not_checkpointed(layers))


def _chunked_loss(work: StepWork, wish: Applied) -> Asked:
    runs_again = classes_of(work.scope) is not None and work.scope.workload.trains and is_timed(work)
    change = head_run_again(work) if runs_again else Change()
    effect = f"The head and the loss take the tokens in {changes.LOSS_CHUNKS} chunks."
    return Asked(str(wish), change, effect, "The trace shows no loss over a vocabulary.", changes.chunked_loss)
