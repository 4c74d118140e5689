"""Telling from a job's optimizer calls where its steps end."""

from collections import deque
from collections.abc import Collection
from weakref import WeakSet

from torch.optim import Optimizer

# Enough to remember an optimizer that joins in every few steps, and few enough to forget how the job began.
_UPDATES_REMEMBERED = 32


class Cadence:
    """An update is a run of optimizer calls with no forward pass between them. A step ends with an update.

    Where updates take turns, as in a GAN, it ends with that of the optimizers that appeared last. Which call is an
    update's last shows only later, so it is foretold from the updates before. The first time that an update is longer
    than those, its extra calls fall into the next step.
    """

    def __init__(self) -> None:
        self.optimizers: WeakSet[Optimizer] = WeakSet()
        self.steps = 0
        self._closers: WeakSet[Optimizer] = WeakSet()  # those whose updates end steps
        self._lengths: deque[int] = deque(maxlen=_UPDATES_REMEMBERED)  # in calls, of updates that ended steps
        # Of the current update:
        self._calls = 0
        self._callers: WeakSet[Optimizer] = WeakSet()
        self._by_newcomers = self._closes = self._counted = False

    @property
    def step_is_over(self) -> bool:
        return self._step_is_open and self._calls == max(self._lengths, default=1)

    @property
    def step_may_be_over(self) -> bool:
        return self._step_is_open and self._calls >= min(self._lengths, default=1)

    @property
    def _step_is_open(self) -> bool:
        return self._closes and not self._counted

    def add_call(self, optimizers: Collection[Optimizer]) -> None:
        """Note one call, or all those of one backward pass. `steps` goes back to 0 if step 0 was ended too soon."""
        if not self._calls:
            self._by_newcomers = not any(optimizer in self.optimizers for optimizer in optimizers)
            if self._by_newcomers and self.steps <= 1:
                self._closers = WeakSet(optimizers)
                self._lengths.clear()
        self._calls += 1
        self._callers.update(optimizers)
        self.optimizers.update(optimizers)
        self._closes |= any(optimizer in self._closers for optimizer in optimizers)
        if self._closes and not self._lengths:
            self.steps, self._counted = 0, False

    def count_step(self) -> None:
        self.steps += 1
        self._counted = True

    def end_update(self) -> None:
        """Note that a forward pass has run. If the update was to end a step and has not, it is counted now."""
        if self._step_is_open:
            self.count_step()
        if self._by_newcomers and not self._closes:  # the update before this one has counted the step
            self._closers.clear()
            self._lengths.clear()
        if self._by_newcomers or self._closes:
            self._closers.update(self._callers)
            self._lengths.append(self._calls)
        self._calls = 0
        self._callers.clear()
        self._by_newcomers = self._closes = self._counted = False
