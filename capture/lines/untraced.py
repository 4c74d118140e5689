"""Running the busiest library code with `sys.settrace` off, since it makes all Python code several times slower.

Only an observed call can be left out like this, as something has to turn tracing on again afterwards.
The user's code that such a call reaches unforeseen, as through a tensor subclass or a saved-tensor hook, gets the line
that called the library.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType

from torch import nn

from ..dynamo import has_compiled
from ..module_calls import observe_calls
from ..patches import UNTRACED, Patches
from ..private import find, look_up
from .sites import Sites

UNTRACED_COST = "recording lines slows the traced steps more"
# They loop over the parameters. Not `step` itself: it runs closures and hooks, and schedulers keep the original.
_OPTIMIZER_PARTS = {
    "torch.optim.optimizer": ("Optimizer.zero_grad",),
    "torch.optim.adam": ("Adam._init_group", "adam"),
    "torch.optim.adamw": ("AdamW._init_group", "adamw"),
    "torch.optim.sgd": ("SGD._init_group", "sgd"),
}


@contextmanager
def libraries_untraced(model: nn.Module | None, sites: Sites) -> Iterator[None]:
    with Patches(UNTRACED_COST) as of_modules, Patches(UNTRACED_COST) as of_optimizers:
        if model is not None:
            _leave_modules(model, sites, of_modules)
        _leave_optimizers(of_optimizers)
        yield


def _leave_modules(model: nn.Module, sites: Sites, patches: Patches) -> None:
    modules = _library_modules(model, sites)
    hooks_of_all = [find(f"nn.modules.module._global_forward_{kind}") for kind in ("pre_hooks", "hooks")]

    def choose(module: nn.Module) -> object:
        """Hooks may be the user's, and come and go at any time."""
        if id(module) in modules and not (module._forward_pre_hooks or module._forward_hooks or any(hooks_of_all)):
            return UNTRACED
        return None

    observe_calls((), patches, choose)


def _leave_optimizers(patches: Patches) -> None:
    """Only while nothing is compiled: a compiled optimizer would compile again when the wrappers come or go."""
    if has_compiled():
        return
    patches.observe("torch._dynamo.convert_frame", "_compile", patches.undo)
    for name, paths in _OPTIMIZER_PARTS.items():
        module = sys.modules.get(name)
        for path in paths:
            if look_up(module, path):
                patches.observe(module, path, lambda: UNTRACED)


def _library_modules(model: nn.Module, sites: Sites) -> dict[int, nn.Module]:
    """By `id`, those with none of the user's code in them or their parts, whose `forward` they might call directly."""

    def has_users_function(members: Iterable[object]) -> bool:
        functions = (inspect.unwrap(member) for member in members if type(member) is FunctionType)
        return any(
            sites.is_users_file(function.__code__.co_filename, str(function.__globals__.get("__name__")))
            for function in functions
            if type(function) is FunctionType
        )

    @cache
    def is_users_class(kind: type) -> bool:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        return bool(file and sites.is_users_file(file, kind.__module__)) or has_users_function(vars(kind).values())

    def is_users(module: nn.Module) -> bool:
        """A `forward` that is set on the module itself could be anything."""
        own = vars(module)
        return "forward" in own or has_users_function(own.values()) or any(map(is_users_class, type(module).__mro__))

    users = {id(module) for module in model.modules() if is_users(module)}
    return {id(module): module for module in model.modules() if users.isdisjoint(map(id, module.modules()))}
