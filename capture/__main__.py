import sys
from importlib.util import find_spec

from .startup.sitecustomize import import_apart


def run(name: str = "capture") -> None:
    if find_spec("torch") is None:  # the command is installed beside `analyze` on laptops too
        print("capture: torch is not installed. Run capture in the environment that runs your model.", file=sys.stderr)
        sys.exit(2)
    from .cli import parse

    command = parse(name, sys.argv[1:])
    for module in [module for module in sys.modules if module.partition(".")[0] in ("capture", "click")]:
        del sys.modules[module]  # the script may have its own of these names
    import_apart("script").run(**command)


if __name__ == "__main__":
    run("python -m capture")
