"""Finding the steps and the model of a program that knows nothing of capture."""

from __future__ import annotations

import functools
import gc
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from .compiler import never_compile
from .devices import capturing_graph
from .messages import say
from .run import Run
from .settings import Settings


class Watcher:
    """Ends a step after each optimizer step or, until there is an optimizer, after each call of the top module.

    It wraps torch's functions, because the global hooks will not do: the optimizer's runs inside the
    `Optimizer.step` range, which a step boundary would cut, and the module's runs inside compiled code.
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder = folder.absolute()
        self._settings = settings
        self._run: Run | None = None
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._sizes: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()
        self._top_size = 0
        self._pacer_id: int | None = None  # of the optimizer or module whose calls end steps
        self._busy = False
        self._home = (os.getpid(), threading.get_ident())  # forked DataLoader workers inherit the wrappers
        self._originals: dict[tuple[type, str], Any] = {}

    @property
    def missed_window(self) -> bool:
        return self._run is None or self._run.missed

    @property
    def _trains(self) -> bool:
        return (nn.Module, "_call_impl") not in self._originals

    def __enter__(self) -> Watcher:
        # Not `__call__`, whose code the profiler relies on to find modules in Python stacks.
        self._watch(nn.Module, "_call_impl", self._after_module_call)
        self._watch(Optimizer, "__init__", self._after_new_optimizer)
        return self

    def __exit__(self, *exception: object) -> None:
        trains = self._trains
        for owner, name in list(self._originals):
            self._unwatch(owner, name)
        self._busy = True  # for wrappers that others still hold, as learning-rate schedulers do
        if self._run:
            self._run.close()
            return
        cause = "the script's optimizer never stepped" if trains else "no module with parameters was called"
        say(
            f"found no steps to trace: {cause}. Other threads and processes are not watched, nor calls inside "
            "compiled code. Put a capture.Window around the loop instead."
        )

    def _watch(self, owner: type, name: str, after: Callable[[Any], None]) -> None:
        """Have `after` follow each call of the method that is not inside another watched call."""
        method = self._originals[owner, name] = getattr(owner, name)

        @functools.wraps(method)
        def watched(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self._busy or (os.getpid(), threading.get_ident()) != self._home:
                return method(instance, *args, **kwargs)
            self._busy = True
            try:
                result = method(instance, *args, **kwargs)
            finally:
                self._busy = False
            after(instance)
            return result

        never_compile(watched, nor_callees=False)
        never_compile(after, nor_callees=True)
        setattr(owner, name, watched)

    def _unwatch(self, owner: type, name: str) -> None:
        setattr(owner, name, self._originals.pop((owner, name)))

    def _after_new_optimizer(self, optimizer: Optimizer) -> None:
        if not self._trains:
            self._unwatch(nn.Module, "_call_impl")
            if self._run and self._run.written:
                say("the script has now made an optimizer; a trace of its steps will take the place of the one above")
            self._drop_run()
        if (type(optimizer), "step") not in self._originals:
            self._watch(type(optimizer), "step", self._after_optimizer_step)

    def _after_optimizer_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            # Of several optimizers the last to appear ends the step. Its first step was counted by the one before.
            self._optimizers.add(optimizer)
            self._pacer_id = id(optimizer)
            trained = (p for known in self._optimizers for group in known.param_groups for p in group["params"])
            self._settings.model = _model_holding(trained)
            if self._run:
                return
        if id(optimizer) == self._pacer_id:
            self._end_step()

    def _after_module_call(self, module: nn.Module) -> None:
        if module not in self._sizes:
            self._sizes[module] = _size(module.parameters())
        if self._sizes[module] > self._top_size and not (self._run and self._run.written):
            self._top_size, self._pacer_id = self._sizes[module], id(module)
            self._drop_run()
            self._settings.model = _model_holding(module.parameters())
        if id(module) == self._pacer_id:
            self._end_step()

    def _end_step(self) -> None:
        if capturing_graph():
            return  # nothing ran, and waiting for the GPU would spoil the graph
        if self._run:
            self._run.step()
        else:
            self._run = Run(self._folder, self._settings, steps_done=1)

    def _drop_run(self) -> None:
        if self._run:
            self._run.close(quietly=True)
            self._run = None


def _size(parameters: Iterable[torch.Tensor]) -> int:
    return sum(p.numel() for p in parameters if not nn.parameter.is_lazy(p))


def _model_holding(parameters: Iterable[torch.Tensor]) -> nn.Module | None:
    """The outermost live module among those that hold the most of these parameters."""
    wanted = {id(p) for p in parameters}
    # Not isinstance, which wakes lazy proxies; a module without `_modules` failed in its constructor.
    modules = [item for item in gc.get_objects() if issubclass(type(item), nn.Module) and "_modules" in vars(item)]
    inner = {id(child) for module in modules for child in module.children()}
    return max(
        (module for module in modules if id(module) not in inner),
        key=lambda root: (_size(p for p in root.parameters() if id(p) in wanted), _size(root.parameters())),
        default=None,
    )
