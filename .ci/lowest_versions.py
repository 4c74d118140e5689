"""Print pip constraints that hold each dependency of analyze at the lowest version that pyproject.toml allows."""

from pathlib import Path

import tomli

project = tomli.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in (*project["dependencies"], *project["optional-dependencies"]["dask"]):
    name, bound, rest = requirement.partition(">=")
    if not bound:
        raise SystemExit(f"pyproject.toml: {requirement} has no lowest version. Give it one with >=.")
    print(f"{name}=={rest}")
