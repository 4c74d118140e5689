"""Take apart the names of module ranges and frames, and module paths."""

import re
from functools import lru_cache
from typing import NamedTuple

import polars as pl

from analyze.names.patterns import compiled, data_file, first_label

_INDEX = "([0-9]{1,6})"  # a longer number is no layer's
_ENDS_IN_INDEX = re.compile(rf"(.*?)[._]?{_INDEX}")
_INDEX_SEGMENT = re.compile(rf"(?:^|\.){_INDEX}(?=\.|$)")
# A part of a block in a stage. Blocks have parts of their own, which the `layers` of a plain MLP have not.
_IN_STAGE = re.compile(rf"(?P<blocks>(?P<stages>.+?)\.{_INDEX}\.(?:blocks|layers))\.{_INDEX}\.")
_ANY_INDEX = re.compile(r"([._])\d+")
_LIGHTNING = re.compile(
    r"(?:\S*\.)?(?P<class>\w+): (?P<path>.*)", re.DOTALL
)  # [pl][module]torch.nn.Linear: layers.0.fc
_FSDP_PATH = re.compile(r" \((?P<path>.*)\)")  # FSDP::pre_forward (layers.0); the root has none
_CLASSES_REMEMBERED = 4096  # more than any model has


class ModuleClass(NamedTuple):
    """The flags are explained in modules.toml."""

    name: str
    category: str
    is_container: bool
    is_layer: bool
    is_one_convolution: bool


def category_and_path(range_names: pl.Series) -> tuple[pl.Series, pl.Series]:
    """From `module/<category>/<path>`."""
    segments = range_names.str.splitn("/", 3).struct.unnest()
    return segments.to_series(1), segments.to_series(2)


def without_category(names: pl.Series) -> pl.Series:
    """A module range's path; any other name as it is."""
    return names.str.replace(data_file("host")["range"]["kind"]["module"], "")


def instances(frame_names: pl.Series) -> pl.Series:
    """`Linear_7` from `nn.Module: Linear_7`."""
    return frame_names.str.replace(data_file("host")["frame"]["is_module"], "")


def lightning_module(range_name: str) -> tuple[str, str]:
    """Its category and path."""
    found = _LIGHTNING.search(range_name)
    return (_module_class(found["class"]).category, found["path"]) if found else ("other", range_name)


def fsdp_module(range_name: str) -> tuple[str, str]:
    """Its category and path. FSDP does not say what a module is, but it shards a model layer by layer."""
    found = _FSDP_PATH.search(range_name)
    path = found["path"] if found else ""
    return "layer" if final_index(path) else "other", path


def class_of(path: str) -> ModuleClass:
    """Of the last instance in a path such as `Block_0.Linear_7`."""
    return _module_class(path.rpartition(".")[2].rpartition("_")[0])


@lru_cache(maxsize=_CLASSES_REMEMBERED)
def _module_class(name: str) -> ModuleClass:
    patterns = data_file("modules")

    def flag(key: str) -> bool:
        return bool(compiled(patterns[key]).search(name))

    category = first_label(patterns["category"], [name])[0] or name
    return ModuleClass(name, category, flag("is_container"), flag("is_layer"), flag("is_one_convolution"))


def final_index(path: str) -> tuple[str, int] | None:
    """`("encoder.layers", 3)` from `encoder.layers.3`, and `("block", 3)` from `block3`."""
    found = _ENDS_IN_INDEX.fullmatch(path)
    return (found[1], int(found[2])) if found else None


def indices(path: str) -> list[tuple[str, int]]:
    """Each segment of the path that is a number, with the path before it."""
    return [(path[: found.start()], int(found[1])) for found in _INDEX_SEGMENT.finditer(path)]


def blocks_and_stages(path: str) -> tuple[str, str] | None:
    """The two lists `("stages.1.blocks", "stages")` from `stages.1.blocks.0.attn`."""
    found = _IN_STAGE.match(path)
    return (found["blocks"], found["stages"]) if found else None


def generic_path(path: str) -> str:
    return _ANY_INDEX.sub(r"\1N", path)
