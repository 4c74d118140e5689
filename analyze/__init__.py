"""Read PyTorch profiler traces: where the step went, and what to fix first.

The names in `__all__` are the whole public interface; submodules are private and may change.
"""

from typing import TYPE_CHECKING, Any

from analyze.model.errors import AnalyzeError

if TYPE_CHECKING:
    from analyze.api import Result, diff, history, load, ranks, scaling

__all__ = ["AnalyzeError", "Result", "diff", "history", "load", "ranks", "scaling"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `analyze --help` and the reader's workers start without polars.
    if name in __all__:
        from analyze import api

        return getattr(api, name)
    raise AttributeError(f"module 'analyze' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
