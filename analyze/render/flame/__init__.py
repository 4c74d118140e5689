"""Call stacks as folded text and as a flame graph. `measure` is "gpu" or "cpu"."""

from analyze.render.flame.picture import svg
from analyze.render.flame.stacks import folded

__all__ = ["folded", "svg"]
