"""A model's modules under the dotted paths that they had before anything wrapped them."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from torch import nn

# torch.compile, FSDP, activation checkpointing, and PEFT's adapted and saved layers
_WRAPPED_NAMES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "base_layer"}


def is_wrapped(parent: nn.Module, name: str) -> bool:
    """Whether the child of this name stands for its parent, and so adds nothing to the path."""
    if name == "module":
        parallel = isinstance(parent, nn.DataParallel | nn.parallel.DistributedDataParallel)
        return parallel or type(parent).__module__.startswith("deepspeed.")
    if name in ("base_model", "model"):
        return type(parent).__module__.startswith("peft.")
    return name in _WRAPPED_NAMES


def children(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield (path if is_wrapped(module, name) else f"{path}.{name}".lstrip(".")), child


def named_modules(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Parents first, but for those whose `id` has been seen. A shared module has its first path."""
    if id(module) not in seen:
        seen.add(id(module))
        yield path, module
        for child_path, child in children(path, module):
            yield from named_modules(child, child_path, seen)


def common_ancestor(paths: Iterable[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def named_parameters(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Parameter]]:
    for name, parameter in module.named_parameters(recurse=False):
        yield f"{path}.{name}".lstrip("."), parameter
    for child_path, child in children(path, module):
        yield from named_parameters(child, child_path)
