import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.capture.scripts import PRELUDE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends signals")
HERE = Path(__file__).resolve().parent
KILLED, FINISHED, WHOLE = -signal.SIGTERM, [2, 3], [2, 3, 4, 5, 6]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    environment = {**os.environ, "PYTHONPATH": str(HERE.parents[1]), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, HERE / "sigterm_jobs.py"]
    return folder, json.loads(subprocess.check_output(command, cwd=folder, env=environment, timeout=600))


@pytest.mark.parametrize(
    ("name", "status", "steps", "log"),
    [
        ("no_handler", KILLED, FINISHED, ""),
        ("handler_exits", 7, FINISHED, ""),
        ("handler_goes_on", 0, FINISHED, "handled finished"),
        ("later_handler_exits", 7, FINISHED, ""),
        ("later_handler_chains", 0, FINISHED, "handled finished"),
        ("handler_kills_again", KILLED, FINISHED, "handled"),
        ("ignored", 0, WHOLE, "finished"),
        ("handler_in_c", 0, WHOLE, "finished"),
        ("event_loop", 0, FINISHED, "finished handled"),
        ("inside_backward", KILLED, FINISHED, ""),
        ("inside_backward_with_handler", 0, FINISHED, "handled finished"),
        ("inside_a_hook_that_hangs", 7, None, ""),
        ("inside_a_c_call_that_hangs", KILLED, None, ""),
        ("while_writing", KILLED, WHOLE, ""),
        ("after_the_window", KILLED, WHOLE, "finished"),
        ("to_a_forked_worker", 0, WHOLE, "-15 finished"),
        ("window_on_another_thread", 0, WHOLE, "finished"),
    ],
)
def test_the_signal_does_what_it_would_have_and_finished_steps_are_kept(jobs, read, name, status, steps, log):
    folder, statuses = jobs
    assert (statuses[name], (folder / name / "log").read_text().split()) == (status, log.split())
    left = [path for path in (folder / name).iterdir() if path.name != "log"]
    assert [read(path).steps for path in left] == ([steps] if steps else [])


def test_the_cut_step_is_marked_and_the_watchdog_is_not_in_the_stacks(jobs, read):
    trace = read(jobs[0] / "no_handler" / "trace.pt.trace.json.gz")
    assert trace.facts["stopped_by"] == "SIGTERM"
    (cut,) = trace.named("unfinished step")
    assert [
        e for e in trace.events if e["cat"] == "python_function" and e["ts"] < cut["ts"] and e["tid"] != cut["tid"]
    ] == []


def test_a_sweep_keeps_the_times_of_its_finished_cases(jobs):
    folder, statuses = jobs
    rows = (folder / "sweep" / "sweep.csv").read_text().splitlines()[1:]
    assert (statuses["sweep"], [row.split(",")[:2] for row in rows]) == (KILLED, [["1", "ok"]])


def test_the_command_dies_by_the_signal_and_leaves_its_steps(tmp_path, python, result):
    body = """
import os, signal
optimizer = torch.optim.SGD(model.parameters())
for number in range(9):
    if number == 4:
        os.kill(os.getpid(), signal.SIGTERM)
    model(x).sum().backward()
    optimizer.step()
"""
    (tmp_path / "job.py").write_text(PRELUDE + body)
    done = python("-m", "capture", "--start", 2, "--steps", 5, "job.py", status=KILLED)
    assert result().steps == FINISHED
    assert "after 2 of its 5 steps" in done.stderr
