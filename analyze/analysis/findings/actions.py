"""What a user does about a finding, and the actions that the causes of several topics share."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import polars as pl

from analyze.analysis.common import IS_COMMUNICATION, LEAST_SHARE
from analyze.analysis.forecast.kernels import Edit, EditOrder
from analyze.analysis.memory.changes import MemoryChange
from analyze.analysis.replay.changes import Change, on_gpu, on_host, without_waits
from analyze.analysis.replay.work import StepWork, calls_of
from analyze.analysis.scope import Scope
from analyze.model import fitted
from analyze.model.intervals import Intervals
from analyze.model.wishes import ACTIONS, Applied

# By serving engine or training framework, with None for none. The names are those of vLLM 0.36, SGLang 1.0,
# transformers 4.57 and 5.27, Lightning 2.6 and DeepSpeed 0.20.
Settings = Mapping[str | None, str]
EXPANDABLE_SEGMENTS = "expandable_segments"  # the one action that changes what fits, and not the peak
_ONE_ALLOCATOR_VARIABLE = (2, 11)  # 2.9 knows the new name, but ignores expandable_segments in it
WORTH_A_GRAPH = 0.1  # of the step; every step has some small gaps, and a graph needs fixed shapes and addresses


class Advice:
    """A template for `wording` with its values. `{setting}` is that of the job's engine or framework."""

    def __init__(self, template: str, settings: Settings | None = None, **values: float | str | None) -> None:
        self.template, self.settings, self.values = template, settings or {}, values


class Action(NamedTuple):
    name: str
    advice: Advice
    change: Change | None  # to the replayed step; None if it takes no work out of that
    is_upper_bound: bool = False
    least_share: float = LEAST_SHARE  # of the step; a smaller saving is not worth the work
    recasts: Mapping[str, str] = {}  # precisions that it turns into others
    is_free: bool = False  # it takes no work and risks nothing, as to turn a debugging switch off
    memory: MemoryChange | None = None  # None if it leaves the peak about as it is, or lowers it by what we cannot say
    edits: tuple[Edit, ...] = ()  # of the kernels, beside the `change`
    is_exact: bool = False  # the user has said by how much it changes the work
    is_peak_rough: bool = False  # what it saves of memory is too unsure to count on for a fit
    amount: float | None = None  # as `--apply` takes it
    follows: str | None = None  # the action that it builds on, if the plan has both
    needs: str | None = None  # an action that must come first. Its `change` has that done
    includes: tuple[str, ...] = ()  # actions that it does by the way, and that a large fault deserves by name
    stands_in_for: str | None = None  # the usual action for this cause; this one is advised only where it does better

    @property
    def spelling(self) -> str | None:
        """For `--apply`, if that has it."""
        return Applied(self.name, self.amount).spelling if self.name in ACTIONS else None

    @property
    def batch_factor(self) -> float:
        """The samples of a step afterwards, as a multiple."""
        return self.amount if self.name == "batch_factor" and self.amount else 1


def memory_changes(actions: Iterable[Action], only_sure: bool = False) -> list[MemoryChange]:
    """In the order of their edits, and once each: two causes can have the same action."""
    ordered = sorted(actions, key=lambda action: action.edits[0].order if action.edits else max(EditOrder))
    return list(
        dict.fromkeys(action.memory for action in ordered if action.memory and not (only_sure and action.is_peak_rough))
    )


def allocator_variable(scope: Scope) -> str:
    """The old name always works."""
    is_new = (scope.linked.header.torch_release or ()) >= _ONE_ALLOCATOR_VARIABLE
    return "PYTORCH_ALLOC_CONF" if is_new else "PYTORCH_CUDA_ALLOC_CONF"


def cuda_graphs(advice: Advice, launching: Intervals, launches: pl.DataFrame, is_upper_bound: bool = False) -> Action:
    """A graph replays these launches, in place of the host's time in `launching`."""
    change = on_host(launching, fitted.GRAPH_HOST) + on_gpu(launches.filter(~pl.col("graph")), 1, fitted.GRAPH_GAP)
    return Action("cuda_graphs", advice, change, is_upper_bound, WORTH_A_GRAPH)


def remove_syncs(work: StepWork, advice: Advice, syncs: pl.DataFrame) -> Action:
    """A wait for work that is not in the file would only move to the GPU."""
    calls, reads = Intervals.of(syncs), work.launches.filter(direction="device_to_host")
    waiting = (calls | calls_of(reads)) - Intervals.of(work.scope.linked.unrecorded)
    return Action("remove_syncs", advice, without_waits(calls) + on_host(waiting, 0))


def hide_communication(work: StepWork, advice: Advice, host_waits: Intervals) -> Action:
    change = on_gpu(work.launches.filter(IS_COMMUNICATION), 0) + on_host(host_waits, 0)
    return Action("hide_communication", advice, change, is_upper_bound=True)
