"""Observing the eager calls of modules, with nothing stored on them and nothing that torch.compile would notice.

Hooks would be saved and copied with the job's modules, switch off fused paths, and fail the guards of compiled code.
So the `_call_impl` of `nn.Module` is observed. Not `__call__`, by whose code the profiler finds modules in stacks.
"""

import re
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from .dynamo import compiled_codes
from .patches import Observation, Patches, unwrapped
from .private import find

MODULE_CALL = "nn.Module._call_impl"
_REFERENCE = "unpatched_nn_module_call_impl"
# Newer releases guard the function itself, where a module has hooks or a `__call__` of its own.
_GUARDED_FROM = "2.14"
_GUARD = re.compile(r"\['_call_impl'\]|\._compiled_call_impl\.(\w+\.__func__|__code__)")


def hide_from_dynamo(patches: Patches) -> None:
    """Have it trace the original, and so make the graphs of a plain run, which then serve with and without us."""

    def show_original() -> Observation:
        with unwrapped(nn.Module, "_call_impl"):
            yield

    def mend_reference() -> None:
        """As it loads, Dynamo keeps the function to compare with."""
        if find(MODULE_CALL) is getattr(utils := sys.modules["torch._dynamo.utils"], _REFERENCE, 0):
            with unwrapped(nn.Module, "_call_impl"):
                setattr(utils, _REFERENCE, find(MODULE_CALL))

    def drop_guards(_manager: object, _code: object, graph: Any) -> None:
        graph.guards.inner -= {guard for guard in graph.guards if _GUARD.search(guard.name)}

    patches.after_import("torch._dynamo.utils", mend_reference)
    patches.observe("torch._dynamo.convert_frame", "_compile", show_original)
    if torch.__version__ >= _GUARDED_FROM:
        patches.observe("torch._dynamo.guards", "CheckFunctionManager.__init__", drop_guards)


def observe_calls(modules: Iterable[nn.Module], patches: Patches, observer: Callable[[nn.Module], object]) -> None:
    """The observer gets at least the calls of these modules."""
    in_compiled_code = ExitStack()

    def stay_out_of_compiled_code(dynamo_callback: object) -> None:
        if dynamo_callback is None:
            in_compiled_code.close()
        else:
            in_compiled_code.enter_context(unwrapped(nn.Module, "_call_impl"))

    def observe_compiled_call(module: nn.Module) -> None:
        """`module.compile()` has bound the original. torch leaves this attribute out of copies and checkpoints."""
        patches.observe(module, "_compiled_call_impl", lambda: observer(module))

    hide_from_dynamo(patches)
    patches.observe(torch, MODULE_CALL, observer)
    if _guarded_already():
        patches.observe("torch._dynamo.eval_frame", "_maybe_set_eval_frame", stay_out_of_compiled_code)
        return
    for module in modules:
        if getattr(module, "_compiled_call_impl", None) is not None:
            observe_compiled_call(module)


def _guarded_already() -> bool:
    """Whether code that was compiled before capture looked on would compile again if it found our wrapper."""
    if torch.__version__ < _GUARDED_FROM or not (codes := compiled_codes()):
        return False
    entries_of = find("_C._dynamo.eval_frame._debug_get_cache_entry_list")
    entries = (entry for code in codes if entries_of for entry in entries_of(code))
    return any(_GUARD.search(str(getattr(entry, "guard_manager", ""))) for entry in entries)
