"""One list of whole steps from those of each process. Several have steps where ranks were merged into one file."""

from collections import defaultdict

from analyze.link.steps.process import CUT_SHORT, EMPTY, Step
from analyze.model.notices import Notice, notice
from analyze.model.words import MOST_LISTED, counted

_LET_THE_LOOP_RUN = "To record every step whole, let the loop outlast the profiler's schedule."


def merge_processes(found: dict[int, list[Step]]) -> tuple[list[Step], dict[int, list[Step]], list[Notice]]:
    """The whole steps; each process's own, if they ran side by side; and the warnings."""
    lists = list(found.values())
    if len(lists) == 1:
        return _whole(lists[0]), {}, _flaw_notices(lists[0])
    if max(steps[0].start for steps in lists) >= min(steps[-1].end for steps in lists):  # one run after another
        steps = _renumbered(sorted((step for steps in lists for step in steps), key=lambda step: step.start))
        return _whole(steps), {}, _flaw_notices(steps)

    if not set.intersection(*({step.number for step in steps} for steps in lists)):
        found = {process: _renumbered(steps) for process, steps in found.items()}
    copies: defaultdict[int, list[Step]] = defaultdict(list)
    for step in (step for steps in found.values() for step in steps):
        copies[step.number].append(step)
    steps = [_together(copies[number], len(found)) for number in sorted(copies)]
    if all(step.flaw for step in steps):
        steps = [step._replace(flaw=None) for step in steps]
    numbers = {step.number for step in steps if not step.flaw}
    by_process = {process: [step for step in own if step.number in numbers] for process, own in found.items()}
    several = notice("several_processes", f"{counted(len(found), 'process', 'processes')} in this file each run steps.")
    return _whole(steps), {process: own for process, own in by_process.items() if own}, [several, *_flaw_notices(steps)]


def _together(copies: list[Step], processes: int) -> Step:
    """Ranks wait for each other, so a step begins and ends with the last of them."""
    flaw = next((step.flaw for step in copies if step.flaw), None if len(copies) == processes else CUT_SHORT)
    start, end = max(step.start for step in copies), max(step.end for step in copies)
    return Step(copies[0].number, start, end, all(step.follows for step in copies), flaw)


def _renumbered(steps: list[Step]) -> list[Step]:
    return [step._replace(number=index) for index, step in enumerate(steps)]


def _whole(steps: list[Step]) -> list[Step]:
    whole = []
    for index, step in enumerate(steps):
        if not step.flaw:
            whole.append(step._replace(follows=step.follows and index > 0 and not steps[index - 1].flaw))
    return sorted(whole, key=lambda step: step.start)


def _flaw_notices(steps: list[Step]) -> list[Notice]:
    flawed = [f"step {step.number} is {step.flaw}" for step in steps if step.flaw]
    if not flawed:
        return []
    text = ", ".join(flawed[:MOST_LISTED]).capitalize()
    if len(flawed) > MOST_LISTED:
        text += f", and {len(flawed) - MOST_LISTED} more are not whole"
    found = notice("partial_step", f"{text}.")
    return [Notice(found.code, f"{found.message} {_LET_THE_LOOP_RUN}") if steps[-1].flaw == EMPTY else found]
