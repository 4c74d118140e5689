"""Detect the steps that are not whole: empty ones, and a last one that the end of the recording cut short."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.link.steps.process import CUT_SHORT, EMPTY, Process, Step
from analyze.model.indices import Index, rows_between

_NEXT_TO_NONE = 0.1  # of the work that every other step has in a phase
_ALIKE = 0.9  # two amounts of work within this ratio are the same, but for logging and the like


class _Content(NamedTuple):
    names: Index  # of its work, in order
    phases: Counter[str | None]
    ops: int

    @property
    def model_work(self) -> int:
        """Without the update, which steps that only accumulate gradients lack."""
        return len(self.names) - self.phases["optimizer"] - self.phases["other"]


def without_partial_steps(steps: list[Step], process: Process) -> list[Step]:
    """The same steps, with a `flaw` on those that are not whole. At least one is left without."""
    contents = [_content(step, process) for step in steps]
    if not any(len(content.names) for content in contents):
        return steps  # the trace does not show what any step did
    flaws = [step.flaw for step in steps]
    for index, content in enumerate(contents):
        # At either end, a few ops with no kernel are the loop starting or stopping. In between they are a step.
        if not len(content.names) and (not content.ops or index in (0, len(steps) - 1)):
            flaws[index] = EMPTY
    others = [content for content, flaw in zip(contents[:-1], flaws, strict=False) if not flaw]
    if others and contents[-1].ops >= max(min(other.ops for other in others), 1):
        flaws[-1] = steps[-1].flaw  # the host did it all, so at most its kernels were lost
    elif others and not flaws[-1] and _is_cut(contents[-1], others):
        flaws[-1] = CUT_SHORT
    return steps if all(flaws) else [step._replace(flaw=flaw) for step, flaw in zip(steps, flaws, strict=True)]


def _content(step: Step, process: Process) -> _Content:
    def inside(events: pl.DataFrame) -> slice:
        return rows_between(events["start"].to_numpy(), step.start, step.end)

    work, ops = inside(process.work), inside(process.ops)
    phases = Counter(dict(process.work["phase"][work].value_counts().rows()))
    return _Content(process.work["name_id"].to_numpy()[work], phases, ops.stop - ops.start)


def _is_cut(last: _Content, others: list[_Content]) -> bool:
    """A step that is merely smaller, as at the end of an epoch, still has every phase."""
    if len(last.names) >= min(len(other.names) for other in others):
        return False

    def usual(phase: str) -> int:
        return min(other.phases[phase] for other in others)

    def lacks(phase: str) -> bool:
        return usual(phase) > 0 and last.phases[phase] <= _NEXT_TO_NONE * usual(phase)

    # With one other step, a missing update may be gradient accumulation.
    if lacks("forward") or lacks("backward") or (lacks("optimizer") and len(others) > 1):
        return True
    matching = np.logical_and.accumulate(last.names == others[-1].names[: len(last.names)]).sum()
    if update := last.phases["optimizer"]:  # an unfused update can be half of a step, so the cut can fall inside it
        return bool(matching == len(last.names)) and update < _ALIKE * usual("optimizer")
    sizes = [other.model_work for other in others]
    if min(sizes) < _ALIKE * max(sizes) or last.model_work >= _ALIKE * min(sizes):
        return False
    # The others are all of a size, and this one is how they begin.
    return bool(matching >= _ALIKE * len(last.names))
