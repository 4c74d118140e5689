"""The entries of names/memory.toml, and what a module's path says where a trace has no ranges."""

from collections.abc import Iterable

import polars as pl

from analyze.names import modules
from analyze.names.patterns import compiled, data_file, matching, searched


def op_is(trait: str, names: pl.Series) -> pl.Series:
    """For each of these names of ops, whether it has the trait."""
    return matching(data_file("memory")["op"][trait], names)


def positions(argument: str) -> dict[str, int]:
    """Of the `weight` or the `type` among the arguments of each op that has one."""
    found: dict[str, int] = data_file("memory")[f"{argument}_position"]
    return found


def sharding_ranges() -> dict[str, str]:
    """For kinds of memory, the pattern of the ranges in which FSDP makes it."""
    found: dict[str, str] = data_file("memory")["range"]
    return found


def state_multiples(optimizers: Iterable[str]) -> tuple[float, float]:
    """The least and the most state that the first of these keeps. With no optimizer there is none."""
    for name in optimizers:
        entries = data_file("memory")["optimizer"]
        least, most = next(entry["state"] for entry in entries if compiled(entry["name"]).search(searched(name)))
        return least, most
    return 0, 0


def layer_in(path: str) -> tuple[str, int] | None:
    """The stack and the index of the layer that a module is in."""
    return next(iter(modules.indices(path)), None)


def generic_paths(paths: pl.Series) -> pl.Series:
    """With N for each index."""
    return paths.replace({path: modules.generic_path(f".{path}")[1:] for path in paths.drop_nulls().unique()})
