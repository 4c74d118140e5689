"""The findings of one trace that are surely gone in another."""

from analyze.analysis.compare.taken.actions import FIXED, Deed
from analyze.analysis.compare.taken.habits import Habits
from analyze.analysis.findings.finding import findings_of
from analyze.analysis.replay.model import Replays, step_model
from analyze.analysis.scope import Scope
from analyze.known.habits import fixable
from analyze.report.model import Report

_BEYOND_CHANCE = 0.05  # of the step; a smaller stall of the host comes and goes between runs
_MOST_LEFT = 1 / 3  # of the time that a cause touched


def fixes_between(sides: tuple[Report, Report], habits: tuple[Habits, Habits], actions: list[Deed]) -> list[Deed]:
    (base, new), (before, after) = sides, habits
    options = [set(side.summary["profiler_options"].split(", ")) & {"ops", "shapes"} for side in sides]
    if options[0] - options[1] or before.from_capture > after.from_capture:  # the new trace might only not show them
        return []
    names = {action.name for action in actions}
    codes = set(fixable("of_the_loop")) | set(() if names & {"compile", "cuda_graphs"} else fixable("of_the_model"))
    if new.summary["padding_share"] is None or "batch_factor" in names:
        codes.discard("padding")
    went = [
        (code, title)
        for code, title, share in base.frame("findings").select("code", "title", "saving_share").rows()
        if code in codes - set(new.frame("findings")["code"])
        and (code not in fixable("of_the_loop") or (share or 0) >= _BEYOND_CHANCE)
    ]
    found = []
    for code, title in went:
        old_ns, new_ns = (side.ask("compare.taken.fixes:touched_ns", list[float], code) for side in sides)
        # An action moves what limits the step, and so how long the host waits anywhere.
        if not new_ns or (not actions and sum(new_ns) < _MOST_LEFT * sum(old_ns)):
            found.append(Deed(code, FIXED, f"This is gone: {title}."))
    return found


def touched_ns(scope: Scope, code: str) -> list[float]:
    """What a finding's fix acts on in a step, on the GPU and on the host, however little. Empty without the cause."""
    if (finding := findings_of(scope).get(code)) is None:
        return []
    if (change := finding.action.change) is None:
        return [step_model(scope).traced_ns]
    touched = Replays(step_model(scope), [change]).touched(change)
    return [touched.gpu_ns, touched.host_ns]
