"""What steps are detected from: one host process's ranges, ops and launches."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.model.indices import Index, as_index
from analyze.model.named import NamedTrace

EMPTY, CUT_SHORT = "empty", "cut short"


class Step(NamedTuple):
    """On the host."""

    number: int
    start: int
    end: int
    follows: bool  # it comes straight after the step before it in the list
    flaw: str | None = None  # EMPTY or CUT_SHORT if it is no whole step
    covers_all: bool = False  # it stands for a whole trace in which no steps are detected


class HostWork(NamedTuple):
    """Each table has `thread`, `start` and `end` on the host."""

    kernels: pl.DataFrame  # their launches, with `name_id`, `phase` and `is_update_kernel`
    outermost_ops: pl.DataFrame  # with `name_id`
    phased_ops: Callable[[], pl.DataFrame]  # the same with `phase`, which only a trace without kernels needs
    graph_makers: pl.DataFrame  # forward ops whose backward ran


class Process:
    """Its tables are in order of start."""

    def __init__(self, trace: NamedTrace, host: HostWork, number: int) -> None:
        self.trace = trace
        self._host = host
        self._is_own_thread = trace.processes.to_numpy() == number

    def own(self, events: pl.DataFrame) -> pl.DataFrame:
        rows = np.flatnonzero(self._is_own_thread[events["thread"].to_numpy()])
        return events[rows[events["start"].to_numpy()[rows].argsort(kind="stable")]]

    @cached_property
    def kernels(self) -> pl.DataFrame:
        return self.own(self._host.kernels)

    @cached_property
    def ops(self) -> pl.DataFrame:
        return self.own(self._host.outermost_ops)

    @cached_property
    def work(self) -> pl.DataFrame:
        """With `name_id` and `phase`: the kernels, or the ops if there are none."""
        return self.kernels if self.kernels.height else self.own(self._host.phased_ops())

    @cached_property
    def graph_making_times(self) -> Index:
        return as_index(self.own(self._host.graph_makers)["start"])
