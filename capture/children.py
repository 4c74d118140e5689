"""Handing the command's orders to the Python processes that a script starts.

They travel in the environment, with startup/sitecustomize.py on PYTHONPATH to pick them up. They are there only while
a process is being started, and the new one removes them first thing, so that no script sees them. A Python that is
started with -I, -E or -S does not pick them up.
"""

import json
import os
import re
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

from .patches import Observation, Patches

_ORDERS = "_CAPTURE_JOB"
_STARTUP_FOLDER = os.path.join(os.path.dirname(__file__), "startup")  # noqa: PTH118, PTH120
# Other programs would keep the variables, and are started without them.
_MAY_START_PYTHON = re.compile(
    rf"python|torchrun|accelerate|deepspeed|\.(py|sh)\b|{re.escape(sys.executable or 'python')}"
)

Environment = MutableMapping[str, str]


def hand_on(orders: dict[str, Any], patches: Patches, *, before_exec: Callable[[], bool]) -> None:
    """`before_exec` is called when another program is to take over this process, and says if that is the script's."""

    def around_popen(_: object, command: object, _1: Any, _2: Any, _3: Any, _4: Any, _5: Any, env: Any) -> Observation:
        return _given(orders, command, env)

    def around_exec(program: str, command: object, env: Environment | None = None) -> Observation:
        if os.access(program, os.X_OK):  # `execvp` tries each folder of the path
            yield from _given(orders | {"is_script": before_exec()}, [program, command], env)

    patches.observe("subprocess", "Popen._execute_child", around_popen)
    patches.observe("multiprocessing.util", "spawnv_passfds", lambda program: _given(orders, program, None))
    patches.observe("multiprocessing.popen_spawn_win32", "Popen.__init__", lambda: _given(orders, "python", None))
    patches.observe(os, "system", lambda command: _given(orders, command, None))
    for name in ("execv", "execve"):
        patches.observe(os, name, around_exec)


def take_orders(environment: Environment) -> dict[str, Any] | None:
    if _ORDERS not in environment:
        return None
    orders: dict[str, Any] = json.loads(environment.pop(_ORDERS))
    path = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry != _STARTUP_FOLDER]
    environment["PYTHONPATH"] = os.pathsep.join(path)
    if not orders.pop("had_path") and not any(path):
        del environment["PYTHONPATH"]
    return orders


def _given(orders: dict[str, Any], command: object, environment: Environment | None) -> Observation:
    environment = os.environ if environment is None else environment
    if (
        not _MAY_START_PYTHON.search(str(command))
        or _ORDERS in environment
        or any(type(key) is not str for key in environment)
    ):
        return
    environment[_ORDERS] = json.dumps(orders | {"had_path": "PYTHONPATH" in environment})
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP_FOLDER, environment.get("PYTHONPATH")]))
    try:
        yield
    finally:
        take_orders(environment)
