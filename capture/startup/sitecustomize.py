"""Runs first in each Python process that a captured script starts, which finds this folder on its PYTHONPATH.

The process may be any Python, so the file asks little of it.
"""

# ruff: noqa: PTH118, PTH120
import importlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(__file__)
_PACKAGE = "_kinetoscope_capture"


def import_apart(name: str) -> "Any":
    """A module of this copy of capture, which need not be on the path, under a name that no script's module has."""
    from importlib.util import module_from_spec, spec_from_file_location

    spec: Any = spec_from_file_location(_PACKAGE, os.path.join(os.path.dirname(_FOLDER), "__init__.py"))
    sys.modules.setdefault(_PACKAGE, module_from_spec(spec))
    return importlib.import_module("." + name, _PACKAGE)


def _run_hidden_sitecustomize() -> None:
    """This file hides the one that the installation may have."""
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    if sys.version_info >= (3, 10):  # noqa: UP036
        import_apart("job").resume()
    _run_hidden_sitecustomize()
