"""Where output goes: checked before the long read, and written whole or not at all."""

import contextlib
import filecmp
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from analyze.model.errors import AnalyzeError
from analyze.run.files import is_merged
from analyze.run.replacing import replacing

FORMATS = ("text", "json", "csv", "tsv", "parquet", "md", "html", "xlsx")
_FOLDER_FORMATS = ("csv", "tsv", "parquet", "json")
_ALIASES = {"txt": "text", "htm": "html", "markdown": "md"}


class Destination(NamedTuple):
    path: Path
    form: str
    is_folder: bool
    inputs: tuple[Path, ...]

    def write(self, files: Iterable[tuple[Path, bytes | Iterable[bytes]]]) -> None:
        """All files appear together at the end; a failure before that leaves things as they were."""
        home = self.path if self.is_folder else self.path.parent
        made = [folder for folder in (home, *home.parents) if not folder.exists()]
        try:
            home.mkdir(parents=True, exist_ok=True)
            with contextlib.ExitStack() as pending:
                for path, content in files:
                    _refuse_inputs(path, self.inputs)
                    is_device = path.exists() and not path.is_file()  # such as /dev/null or a pipe
                    file = pending.enter_context(path.open("wb") if is_device else replacing(path.resolve()))
                    file.writelines([content] if isinstance(content, bytes) else content)
                    file.flush()
                    if path.is_file() and not filecmp.cmp(path, file.name, shallow=False):
                        _refuse_traces(path)
            made = []
        except OSError as error:
            raise AnalyzeError(
                f"{self.path}: {error.strerror or error}. Nothing was written; choose another -o."
            ) from None
        finally:
            for folder in made:
                with contextlib.suppress(OSError):
                    folder.rmdir()


def destination(
    target: str | os.PathLike[str], form: str | None, inputs: Iterable[Path], formats: tuple[str, ...] = FORMATS
) -> Destination:
    path, inputs = Path(target).expanduser(), tuple(inputs)
    suffix = _ALIASES.get(path.suffix[1:].lower(), path.suffix[1:].lower())
    try:
        _refuse_inputs(path, inputs)
        if path.is_file() and not is_merged(path):  # the same merge may run again, which only its result can show
            _refuse_traces(path)
        says_folder = os.fspath(target).endswith(("/", os.sep)) or path.is_dir()
        is_folder = says_folder or not (suffix or form or path.exists())
        home = next(
            folder for folder in (path if is_folder else path.parent, *path.absolute().parents) if folder.exists()
        )
        is_device = path.exists() and not (path.is_file() or path.is_dir())
    except OSError as error:
        raise AnalyzeError(f"{path}: {error.strerror}. Choose another -o.") from None
    if is_folder:
        if (form := form or "csv") not in _FOLDER_FORMATS or form not in formats:
            raise AnalyzeError(f"{path}: a folder cannot take this output. Give -o a file name.")
    elif form and suffix in formats and suffix != form and suffix != "text":
        raise AnalyzeError(f"{path}: its suffix disagrees with --format {form}. Drop one of them.")
    elif (form := form or suffix) not in formats:
        raise AnalyzeError(f"{path}: unknown kind of output. End it in .{', .'.join(formats[1:])}, or pass --format.")
    if not home.is_dir():
        raise AnalyzeError(f"{path}: {home} is a file, not a folder. Choose another -o.")
    if not is_device and not (os.access(home, os.W_OK) and (not path.is_file() or os.access(path, os.W_OK))):
        raise AnalyzeError(f"{path}: it cannot be written. Check the permissions, or choose another -o.")
    return Destination(path, form, is_folder, inputs)


def _refuse_inputs(path: Path, inputs: tuple[Path, ...]) -> None:
    if path.is_file() and any(source.is_file() and path.samefile(source) for source in inputs):
        raise AnalyzeError(f"{path}: it is an input, and would be overwritten. Choose another -o.")


def _refuse_traces(path: Path) -> None:
    from analyze.read.sniffing import holds_trace  # most runs replace no file

    if holds_trace(path):
        raise AnalyzeError(f"{path}: it holds a trace, which would be overwritten. Choose another -o, or delete it.")
