"""Running a script or a module as `python` itself would."""

import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any

from . import messages
from .failures import name_of_failure
from .job import Job


def run(script: str, args: tuple[str, ...], as_module: bool, orders: dict[str, Any]) -> None:
    """Ends as the script does, or exits with 1 if that succeeded and left no trace."""
    os.environ.pop("CAPTURE_OUT", None)  # or it would also switch on a Window in the script
    messages.stream = sys.stderr
    job = Job(orders, is_script=True)
    try:
        _run_as_main(script, args, as_module)
    except BaseException as error:
        if not job.close(error) and not name_of_failure(error):
            sys.exit(1)
        if not isinstance(error, SystemExit):
            _leave_out_own_frames(error.__traceback__)
        raise
    if not job.close(None):
        sys.exit(1)


def _run_as_main(script: str, args: tuple[str, ...], as_module: bool) -> None:
    """Unlike runpy's public functions, this leaves `__main__` in place for threads and `atexit` handlers."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    interpreter = [part for part in sys.orig_argv[: -len(sys.argv)] if part != "-m"]
    sys.orig_argv = [*interpreter, *["-m"] * as_module, script, *args]
    sys.argv = ["-m" if as_module else script, *args]
    path = os.path.join(Path.cwd(), script)  # noqa: PTH118  (Path would drop a "./" that Python keeps)
    is_package = not as_module and pkgutil.get_importer(path) is not None  # a folder or a zip file
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = str(Path.cwd()) if as_module else path if is_package else str(Path(path).resolve().parent)
    if as_module or is_package:
        runpy._run_module_as_main(script if as_module else "__main__", as_module)  # type: ignore[attr-defined]
        return
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with Path(path).open("rb") as file:
        compiled = pkgutil.read_code(file)
    exec(compiled or compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))


def _leave_out_own_frames(frames: TracebackType | None) -> None:
    """Python itself reports the error and chooses the exit status. Have it show only the script's frames."""
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, _: object) -> None:
        sys.excepthook = hook
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = show
