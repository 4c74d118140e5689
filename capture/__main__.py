import sys

from . import _HAS_TORCH, _NO_TORCH


def run(name: str = "capture") -> None:
    if not _HAS_TORCH:
        print(f"capture: {_NO_TORCH}", file=sys.stderr)
        sys.exit(2)
    from .cli import main

    main(prog_name=name)


if __name__ == "__main__":
    run("python -m capture")
