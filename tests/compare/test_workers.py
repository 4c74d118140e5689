"""Local workers and Dask clusters, when all goes well and when it does not."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
from distributed import Client, LocalCluster

from analyze.read.processes import Processes
from tests.compare.jobs import mesh

pytestmark = pytest.mark.slow
PATIENCE_S = 90


@pytest.fixture
def job(tmp_path):
    return mesh(slow_rank=2, delay=700).write(tmp_path)


@contextmanager
def started(*args):
    command = [sys.executable, "-m", "analyze", *map(str, args)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def cluster(workers):
    return LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_processes_and_a_dask_cluster_give_the_same(job, run_analyze):
    def report(*flags):
        return json.loads(run_analyze("ranks", job, "--format", "json", *flags).stdout)

    with cluster(2) as local, Client(local) as client:
        remote = report("--scheduler", local.scheduler_address)
        until(lambda: not client.who_has())  # no result stays on the cluster
    assert remote == report("--jobs", "2") == report("--jobs", "1")
    assert remote["summary"]["straggler"] == 2


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_the_command(job, how):
    for copy in range(400):
        (job / f"copy{copy}.json").write_bytes((job / "rank0.json").read_bytes())
    with started("ranks", job, "--jobs", "2") as command:
        parent = psutil.Process(command.pid)
        until(lambda: sum(child.num_threads() > 1 for child in parent.children()) == 2)
        children = parent.children()
        command.send_signal(how)
        _, errors = command.communicate(timeout=PATIENCE_S)
        until(lambda: all(map(is_gone, children)))
    if how == signal.SIGTERM:
        assert (command.returncode, errors) == (143, "")


def test_a_worker_that_dies_is_one_line(job):
    for copy in range(400):
        (job / f"copy{copy}.json").write_bytes((job / "rank0.json").read_bytes())
    with started("ranks", job, "--jobs", "2") as command:
        parent = psutil.Process(command.pid)
        until(lambda: len(parent.children()) == 2)
        parent.children()[0].kill()
        _, errors = command.communicate(timeout=PATIENCE_S)
    assert command.returncode == 2
    assert errors == f"error: {job}: a worker died, perhaps for lack of memory. Lower --jobs.\n"


def test_a_busy_worker_ends_with_a_parent_that_is_killed():
    script = """
import os, time
from analyze.read.processes import Processes
workers = Processes(1)
pid = workers.submit(os.getpid).result()
workers.submit(time.sleep, 1000)
time.sleep(0.5)
print(pid, flush=True)
time.sleep(1000)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    until(lambda: is_gone(worker))


def test_a_failure_in_a_worker_keeps_its_traceback_and_the_worker():
    with Processes(1) as workers:
        with pytest.raises(RuntimeError, match=r"(?s)Traceback.*ZeroDivisionError"):
            workers.submit(divmod, 1, 0).result()
        assert workers.submit(divmod, 7, 2).result() == (3, 1)


def test_a_cluster_without_workers_says_so_once_and_goes_on_when_one_comes(job):
    with cluster(0) as local, started("ranks", job, "--scheduler", local.scheduler_address) as command:
        assert "it has no workers" in command.stderr.readline()
        local.scale(1)
        output, errors = command.communicate(timeout=PATIENCE_S)
    assert (command.returncode, "no workers" in errors) == (0, False)
    assert "Rank 2 is the straggler" in output


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_scheduler_that_stops_is_one_line(job, tmp_path_factory, how):
    about = tmp_path_factory.mktemp("cluster") / "scheduler.json"
    flags = ["--host", "127.0.0.1", "--port", "0", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    start = [sys.executable, "-m", "distributed.cli.dask_scheduler", *flags, "--scheduler-file", about]
    with subprocess.Popen(start, stderr=subprocess.DEVNULL) as scheduler:
        try:
            until(lambda: about.exists() and about.read_text().rstrip().endswith("}"))
            address = json.loads(about.read_text())["address"]
            with started("ranks", job, "--scheduler", address) as command:
                assert "it has no workers" in command.stderr.readline()
                scheduler.send_signal(how)
                _, errors = command.communicate(timeout=PATIENCE_S)
        finally:
            scheduler.kill()
    assert command.returncode == 2
    assert errors == f"error: --scheduler {address}: it stopped after 0 of 4 traces. Start it, and run again.\n"
