"""Ranges named `call/<function>` around library calls that take long and show few ops or none."""

import sys
from types import ModuleType

from .dynamo import compiled_codes
from .patches import Observation, Patches
from .ranges import in_range

CALLS_COST = "saves, empty_cache() and gc.collect() have no ranges"
# The name of each range, and the module and the name of its function.
_CALLS = {
    "call/torch.save": ("torch", "save"),
    "call/safetensors.save_file": ("safetensors.torch", "save_file"),
    "call/torch.distributed.checkpoint.save": ("torch.distributed.checkpoint", "save"),
    "call/torch.cuda.empty_cache": ("torch.cuda", "empty_cache"),
    "call/gc.collect": ("gc", "collect"),
}


def call_ranges() -> Patches:
    patches = Patches(CALLS_COST)
    guarded = _names_in_compiled_code()
    range_of: dict[int, str] = {}  # by the function's `id`

    def observe(owner: ModuleType | str, name: str, range_name: str) -> None:
        def around() -> Observation:
            return in_range(range_name)

        if name not in guarded:
            patches.observe(owner, name, around)

    for range_name, (module, name) in _CALLS.items():
        if module not in sys.modules:
            observe(module, name, range_name)
        elif function := _globals(sys.modules[module]).get(name):
            range_of[id(function)] = range_name
    # Wherever it has been imported to: transformers, for one, calls `save_file` under a name of its own.
    for owner in list(sys.modules.values()):
        if not range_of.keys().isdisjoint(map(id, _globals(owner).values())):
            for name, value in list(_globals(owner).items()):
                if id(value) in range_of:
                    observe(owner, name, range_of[id(value)])
    return patches


def _globals(module: object) -> dict[str, object]:
    """Past the hooks of a lazy module, which would load it."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _names_in_compiled_code() -> set[str]:
    """Dynamo guards the function that is called at a graph break, and would compile again if it found a wrapper."""
    return {name for code in compiled_codes() for name in code.co_names}
