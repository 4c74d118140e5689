"""Finding the steps and the model of a program that knows nothing of capture."""

import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from .backward import BackwardWatch, forward_mark
from .cadence import Cadence
from .devices import capturing_graph
from .ending import Ending
from .facts import rank_and_world_size
from .failures import contained, name_of_failure
from .history import History
from .messages import say
from .models import live, model_holding, optimized, size_of
from .module_calls import MODULE_CALL, hide_from_dynamo
from .out_of_memory.watch import OutOfMemoryWatch
from .patches import Observation, Patches
from .run import Run, why_no_trace
from .settings import Settings

T = TypeVar("T")


class Watcher:
    """Ends a step after the optimizers' update or, until there is an optimizer, after each call of the top module.

    It observes torch's functions, because the global hooks will not do: the optimizer's runs inside the
    `Optimizer.step` range, which a step boundary would cut, and the module's runs inside compiled code.
    """

    def __init__(self, folder: Path, settings: Settings, thread: int) -> None:
        self._folder, self._settings, self._thread = folder, settings, thread
        self._run: Run | None = None
        self._ending: Ending | None = None

        self._sizes: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._top_size = 0
        self._top_id: int | None = None

        self._optimizer_classes: set[type] = set()
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._cadence = Cadence()
        self._model_found_among = 0  # optimizers
        self._stepped_in_backward: list[Optimizer] = []
        self._sees_passes = False
        self._mark_at_update: object = None

        self._history = History(settings, likely_model=self._likely_model)
        self._history.wants_graphs = self._is_chosen()
        self._backward = BackwardWatch(thread, before=self._before_backward, after=self._after_backward)
        self._open = ExitStack()
        self._open.callback(self._history.close)
        self._open.callback(self._backward.close)
        self._out_of_memory = OutOfMemoryWatch(folder, settings, step=0)
        self._open.callback(self._out_of_memory.close)
        self._patches = self._open.enter_context(Patches("the steps of optimizers are not seen"))
        self._module_calls = self._open.enter_context(Patches("a script with no optimizer shows no steps"))
        hide_from_dynamo(self._open.enter_context(Patches("torch.compile may compile again")))
        self._patches.observe(Optimizer, "__init__", lambda new: self._outermost(self._add_optimizer, new))
        self._module_calls.observe(torch, MODULE_CALL, lambda module: self._outermost(self._after_module_call, module))

    @property
    def missed_window(self) -> bool:
        return self._run is None or self._run.missed

    @property
    def left_only_its_failure(self) -> bool:
        return self._out_of_memory.written is not None

    def close(self, ending: BaseException | None = None, *, quietly: bool = False) -> None:
        """`ending` is the error that ends the job."""
        failure = name_of_failure(ending)
        self._settings.exit, self._ending = False, None  # it is ending by itself
        with self._open:
            if self._out_of_memory.explain(ending, self._run):
                return
            with contained("the last step is lost"):
                self._end_step_if_over()
            if self._run:
                self._run.close(failure, quietly=quietly)
        if quietly:
            return
        if self._run:
            if self._run.rank is None:  # until now the script might have started ranks
                self._run.report_absent_ranks()
        elif failure:
            say(why_no_trace(0, self._settings.start, failure))
        else:
            trains = self._optimizer_classes
            cause = "the script's optimizer never stepped" if trains else "no module with parameters was called"
            say(
                f"found no steps to trace: {cause}. Other threads are not watched, nor processes outside a process "
                "group, nor calls inside compiled code. Put a capture.Window around the loop instead."
            )

    def add_live_optimizers(self) -> None:
        for optimizer in live(Optimizer):
            self._add_optimizer(optimizer)

    def _add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        if not self._optimizer_classes:
            self._module_calls.undo()
            self._patches.observe(torch, "cuda.CUDAGraph.replay", self._before_replay)
            if self._run and self._run.written:
                say("the script has now made an optimizer; a trace of its steps will take the place of the one above")
            self._drop_run()
        if type(optimizer) not in self._optimizer_classes:
            self._optimizer_classes.add(type(optimizer))
            self._patches.observe(type(optimizer), "step", lambda own: self._outermost(self._after_optimizer_step, own))

    def become_rank(self) -> None:
        """A run that began before the process knew its rank would trace it under the wrong one."""
        if self._run and not self._run.written:
            self._drop_run()

    def _is_chosen(self) -> bool:
        return self._settings.includes(rank_and_world_size()[0] or 0)

    def _only_counts(self) -> bool:
        """After the window, steps are still counted, for a job that runs out of memory later.

        Ranks that are to exit together must go on seeing each step end at the same call.
        """
        return self._run is not None and self._run.over and self._cadence.steps > 1 and not self._ending

    def _is_watched_call(self) -> bool:
        on_own_thread = threading.get_ident() == self._thread or self._backward.running  # a GPU's hooks have a thread
        return on_own_thread and not torch.compiler.is_compiling()

    def _outermost(self, after: Callable[[T], None], instance: T) -> Observation:
        """Have `after` follow a call that is not inside another one."""
        if self._is_watched_call():
            with self._patches.paused(), self._module_calls.paused():
                yield
            after(instance)

    def _after_module_call(self, module: nn.Module) -> None:
        if self._optimizer_classes or self._backward.in_backward:  # checkpointing calls modules again
            return
        if module not in self._sizes:
            self._sizes[module] = size_of(module.parameters())
        if self._sizes[module] > self._top_size and not (self._run and self._run.written):
            self._top_size, self._top_id = self._sizes[module], id(module)
            self._drop_run()
            self._settings.model = model_holding(module.parameters())
        # While a graph is captured nothing runs, and waiting for the GPU would spoil it.
        if id(module) == self._top_id and not capturing_graph():
            self._step_run(steps_done=1)

    def _after_optimizer_step(self, optimizer: Optimizer) -> None:
        if self._backward.running:
            self._stepped_in_backward.append(optimizer)
        elif not self._backward.in_backward:
            self._add_call([optimizer])

    def _before_backward(self) -> None:
        # The compiler runs backward passes of its own, on fake tensors.
        if forward_mark() != self._mark_at_update and not torch.compiler.is_compiling():
            self._after_forward()

    def _after_backward(self) -> None:
        stepped, self._stepped_in_backward = self._stepped_in_backward, []
        if stepped:
            self._add_call(stepped)

    def _before_module_call(self) -> None:
        if self._is_watched_call():
            self._end_step_if_over()

    def _before_replay(self) -> None:
        """A CUDA graph hides the passes that it runs."""
        if self._is_watched_call() and not self._backward.in_backward:
            self._end_step_if_over()
            self._after_forward()

    def _add_call(self, optimizers: Collection[Optimizer]) -> None:
        if capturing_graph():
            return
        if not self._sees_passes:  # the job finds its gradients without autograd
            self._cadence.end_update()
        self._mark_at_update = forward_mark()
        self._cadence.add_call(optimizers)
        if self._cadence.steps == 0:
            self._drop_run()
        if self._cadence.step_is_over:
            self._end_step_if_over()
        elif self._cadence.step_may_be_over and not self._module_calls and not self._only_counts():
            self._module_calls.observe(torch, MODULE_CALL, self._before_module_call)

    def _end_step_if_over(self) -> None:
        if self._cadence.step_may_be_over and not self._backward.in_backward and not capturing_graph():
            self._module_calls.undo()
            self._cadence.count_step()
            if not self._only_counts():
                self._find_trained_model()
            self._step_run(steps_done=self._cadence.steps)

    def _after_forward(self) -> None:
        self._sees_passes = True
        if not self._optimizer_classes or capturing_graph():
            return
        self._module_calls.undo()
        steps = self._cadence.steps
        self._cadence.end_update()
        # The end of the step was missed. A run must keep count, but need not begin in the middle of a step.
        if self._cadence.steps > steps:
            self._out_of_memory.end_step(on_time=False)
            if self._run:
                self._run.step()
            self._exit_if_due()

    def _find_trained_model(self) -> None:
        optimizers = self._cadence.optimizers
        if len(optimizers) != self._model_found_among:
            self._model_found_among = len(optimizers)
            self._settings.model = model_holding(optimized(optimizers))

    def _likely_model(self) -> nn.Module | None:
        """For a CUDA graph that is captured before the first update, which will settle the matter."""
        self._settings.model = model_holding(optimized(self._optimizers))
        return self._settings.model

    def _step_run(self, *, steps_done: int) -> None:
        self._out_of_memory.end_step()
        if self._run:
            self._run.step()
            self._exit_if_due()
        else:
            self._run = Run(self._folder, self._settings, self._history, steps_done=steps_done)
            self._ending = Ending(self._run, self._settings, steps_done=steps_done) if self._settings.exit else None
            if self._run.rank is not None:
                self._run.report_absent_ranks()
        if self._run.over:  # a script that deletes its model must get the memory back
            self._settings.model, self._model_found_among = None, 0
            if self._run.written and not self._ending:
                self._module_calls.undo()
                if not self._optimizer_classes:
                    self._out_of_memory.count_from(None)

    def _exit_if_due(self) -> None:
        if self._ending:
            self._ending.count_step()
            self._ending.exit_if_due()

    def _drop_run(self) -> None:
        self._out_of_memory.count_from(self._cadence.steps)
        if run := self._run:
            self._run = self._ending = None
            run.close(keep=False)
            self._history.wants_graphs = self._is_chosen()
