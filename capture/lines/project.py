"""Which files are the user's own, and their paths within the project."""

import os
import re
import sys
from pathlib import Path

# These are often installed editable, and so lie outside site-packages.
_LIBRARIES = frozenset(
    """
    accelerate apex bitsandbytes composer datasets deepspeed diffusers einops fairscale flash_attn hydra lightning
    lightning_fabric liger_kernel mmcv mmengine nemo numpy peft pytorch_lightning ray safetensors sglang timm tokenizers
    torch torchao torchaudio torchmetrics torchrec torchtune torchvision tqdm transformer_engine transformers triton trl
    unsloth vllm wandb xformers
    """.split()  # noqa: SIM905
)
# Code that a library downloads or generates, and imports under a name like these.
_FETCHED = re.compile(r"(transformers|diffusers|datasets)_modules\b|functorch\b|torch\.")
_INSTALLED = {"site-packages", "dist-packages"}
_CACHES = re.compile(r"torchinductor_.*|\.cache|\.triton|unsloth_compiled_cache")
_INDUCTOR_FILE = re.compile(r"c[a-z2-7]{51}\.py")
_PROJECT_MARKS = (".git", ".hg", "pyproject.toml", "setup.py")
_STANDARD_LIBRARY = Path(os.__file__).resolve().parent
_CAPTURE = Path(__file__).resolve().parent.parent


class Project:
    """Its top is the nearest folder at or above the script that looks like a project's, or else the script's own."""

    def __init__(self) -> None:
        self._top: Path | None
        main = sys.modules.get("__main__")
        script = getattr(main, "__file__", None)
        module = getattr(getattr(main, "__spec__", None), "name", "__main__")
        if script and not is_library(Path(script), module):
            file = Path(script).resolve()
            self._top = _marked_folder(file.parent) or _import_folder(file, module)
        else:  # a launcher or a notebook
            self._top = _marked_folder(Path.cwd())
        if self._top and _is_above_projects(self._top):
            self._top = None

    def path_of(self, filename: str, module: str) -> str | None:
        """None unless the file is the user's. One outside the project gets the path by which it is imported."""
        try:
            if is_library(Path(filename), module):
                return None
            file = Path(filename).resolve()
        except (OSError, ValueError):  # the "name" of generated code can be any text
            return None
        top = self._top if self._top and file.is_relative_to(self._top) else _import_folder(file, module)
        return file.relative_to(top).as_posix()


def is_library(file: Path, module: str) -> bool:
    if _INSTALLED.intersection(file.parts) or _FETCHED.match(module) or not file.is_file():
        return True
    package = module.partition(".")[0]
    # Many projects have a `datasets` of their own, but that has no version.
    if package in _LIBRARIES and "__version__" in getattr(sys.modules.get(package), "__dict__", ()):
        return True
    file = file.resolve()
    is_generated = _INDUCTOR_FILE.fullmatch(file.name) or any(map(_CACHES.fullmatch, file.parts))
    is_launcher = file.parent.name in ("bin", "Scripts") and file.suffix != ".py"
    if is_generated or is_launcher or file.is_relative_to(_STANDARD_LIBRARY) or file.is_relative_to(_CAPTURE):
        return True
    # `pip install --target` leaves this beside the package.
    return module != "__main__" and any(_import_folder(file, module).glob(f"{package}-*.dist-info"))


def _marked_folder(start: Path) -> Path | None:
    folders = (folder for folder in (start, *start.parents) if not _is_above_projects(folder))
    # Unlike Path's, this `exists` does not raise in a folder that may not be read.
    return next((top for top in folders if any(os.path.exists(top / mark) for mark in _PROJECT_MARKS)), None)  # noqa: PTH110


def _is_above_projects(folder: Path) -> bool:
    """A home may be a repository of dotfiles, and the paths below its parents hold the user's name."""
    return folder == folder.parent or Path(os.path.expanduser("~")).resolve().is_relative_to(folder)  # noqa: PTH111


def _import_folder(file: Path, module: str) -> Path:
    """The folder that holds the module's outermost package."""
    packages = module.split(".") if file.stem == "__init__" else module.split(".")[:-1]
    folder = file.parent
    while packages and packages.pop() == folder.name:
        folder = folder.parent
    return folder
