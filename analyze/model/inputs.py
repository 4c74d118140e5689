"""The arguments of an op, as far as the profiler records them."""

import re
from math import prod
from typing import Any, NamedTuple

import orjson
import polars as pl

from analyze.model.dtypes import element_bytes, short_name

_LONGEST_TEXT = 240  # a foreach op lists hundreds of tensors


class Inputs(NamedTuple):
    """Arguments by position. A position that is not there reads as empty."""

    dims: list[Any]
    types: list[Any]
    values: list[Any]

    @classmethod
    def from_json(cls, text: str | None) -> "Inputs":
        return cls([], [], []) if text is None else cls(*orjson.loads(text))

    @classmethod
    def at(cls, texts: pl.Series, inputs_id: int | None) -> "Inputs":
        """From a trace's `inputs`."""
        return cls.from_json(None if inputs_id is None else texts[inputs_id])

    def to_json(self) -> str:
        return orjson.dumps([self.dims, self.types, self.values]).decode()

    def shape(self, position: int | None) -> list[int]:
        shape = _at(self.dims, position)
        is_shape = isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)
        return shape if is_shape else []

    def dtype(self, position: int | None) -> str:
        return str(_at(self.types, position))

    def tensors(self) -> list[int]:
        """The positions of those that have a shape."""
        return [position for position in range(len(self.dims)) if self.shape(position)]

    def shapes(self) -> list[list[int]]:
        return list(map(self.shape, self.tensors()))

    def size(self, position: int | None) -> int:
        """A tensor's bytes; 0 for anything else."""
        shape = self.shape(position)
        return prod(shape) * (element_bytes(self.dtype(position)) or 0) if shape else 0

    def value(self, position: int | None) -> str:
        return str(_at(self.values, position))

    def integers(self, position: int | None) -> list[int]:
        """From a value such as "[2, 2]"."""
        return [int(digits) for digits in re.findall(r"-?[0-9]{1,18}", self.value(position))]

    def integer(self, position: int | None) -> int | None:
        return next(iter(self.integers(position)), None)

    def flags(self, position: int) -> list[bool]:
        """From a value such as "[True, False]"."""
        return [word == "True" for word in re.findall("True|False", self.value(position))]

    def shapes_text(self) -> str:
        """As people read it: `bf16[8,1024] bf16[1024,512]`."""
        tensors = [
            f"{short_name(self.dtype(position)) or ''}{dims}".replace(" ", "")
            for position, dims in enumerate(self.dims)
            if dims
        ]
        text = " ".join(tensors) or "[]"
        return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}…"


def _at(arguments: list[Any], position: int | None) -> Any:
    return arguments[position] if position is not None and position < len(arguments) else ""
