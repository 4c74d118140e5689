"""Wall time and peak memory of a command, its child processes included."""

import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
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
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=env)
    parent = psutil.Process(child.pid)
    with ThreadPoolExecutor(1) as clock:  # polling for the exit would add up to 50 ms to a short run
        ending = clock.submit(lambda: (child.wait(), time.perf_counter()))
        while wait([ending], timeout=0.05).not_done:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(one.memory_info().rss for one in (parent, *parent.children(recursive=True))))
    status, ended = ending.result()
    if status:
        raise SystemExit(f"Exit status {status} from: {' '.join(map(str, command))}")
    return Run(ended - started, peak / 2**20)
