"""Wall time and peak memory of a command, its child processes included."""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ANALYZE = (sys.executable, "-m", "analyze")


@dataclass(frozen=True, order=True)
class Run:
    seconds: float
    mib: float


def measure(*command: str | Path, cache: Path | None = None) -> Run:
    env = os.environ | ({"XDG_CACHE_HOME": str(cache)} if cache else {})
    started, peak = time.perf_counter(), 0
    child = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=env)
    while True:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(process.memory_info().rss for process in (child, *child.children(recursive=True))))
        with contextlib.suppress(psutil.TimeoutExpired):
            if status := child.wait(0.05):
                raise SystemExit(f"Exit status {status} from: {' '.join(map(str, command))}")
            return Run(time.perf_counter() - started, peak / 2**20)
