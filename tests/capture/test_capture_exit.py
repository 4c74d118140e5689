"""`--exit` ends a job that would not end by itself."""

import sys
from itertools import count

import psutil
import pytest
import torch

import capture
from capture import ending
from tests.capture.scripts import PRELUDE
from tests.capture.test_capture_ranks import LOOPBACK, TORCHRUN

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")

TRAINING = """
optimizer = torch.optim.SGD(model.parameters())
try:
    for step in range(100):
        try:
            model(x).sum().backward()
            optimizer.step()
        except Exception:
            print("caught")
    print("ran to its end")
finally:
    print("finally in step", step)
"""
INFERENCE = TRAINING.replace("optimizer = torch.optim.SGD(model.parameters())", "").replace("optimizer.step()", "")
IN_BACKWARD = (
    """
optimizer = torch.optim.SGD(model.parameters())
model.mlp.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
"""
    + INFERENCE
)


@pytest.mark.parametrize("script", [TRAINING, INFERENCE, IN_BACKWARD], ids=["training", "inference", "in backward"])
@pytest.mark.parametrize(
    ("start", "last_step", "timed"),
    [
        (6, 7, 3),  # steps 2 to 4 are timed, and 5 warms the profiler
        (2, 10, 5),  # steps 4 and 5 settle, and 6 to 10 are timed
    ],
)
def test_the_job_ends_once_it_is_traced_and_timed(run, result, script, start, last_step, timed):
    done = run(script, f"--exit --start {start} --steps 2 job.py")
    assert (done.exit_code, done.stdout) == (0, f"finally in step {last_step}\n")
    assert f"ending the job after {last_step + 1} steps" in done.stderr
    trace = result()
    assert (trace.steps, trace.facts["stopped_by"]) == ([start, start + 1], None)
    assert (len(trace.facts["unprofiled_steps_us"]), trace.names("unfinished")) == (timed, [])


def test_a_script_that_swallows_the_exit_gets_it_again(run):
    body = TRAINING.replace("except Exception:", "except BaseException:\n            if step > 7: raise")
    done = run(body, "--exit --start 6 --steps 2 job.py")
    assert (done.exit_code, done.stdout) == (0, "caught\nfinally in step 8\n")


def test_an_error_in_the_last_backward_pass_is_not_taken_for_success(run):
    failing = "\nmodel.mlp.bias.register_post_accumulate_grad_hook(lambda _: (1 / (step - 7), None)[1])\ntry:"
    body = IN_BACKWARD.replace("\ntry:", failing).replace("except Exception", "except KeyError")
    assert type(run(body, "--exit --start 6 --steps 2 job.py").error) is ZeroDivisionError


def test_a_job_whose_trace_cannot_be_written_ends_with_1(run):
    done = run("open('traces', 'w').close()" + TRAINING, "--exit --start 6 --steps 2 job.py")
    assert (done.exit_code, done.stdout) == (1, "finally in step 7\n")


def test_a_job_that_never_stops_compiling_ends_without_its_timing(run, result, monkeypatch):
    monkeypatch.setattr("capture.unprofiled.compilations", count().__next__)
    done = run(TRAINING, "--exit --start 6 --steps 2 job.py")
    assert (done.exit_code, done.stdout) == (0, f"finally in step {7 + 3 * 7}\n")
    assert result().facts["unprofiled_step_us"] is None


@pytest.mark.parametrize("from_hooks", [False, True])
def test_a_window_ends_the_job(tmp_path, net, x, read, monkeypatch, from_hooks):
    monkeypatch.setenv("CAPTURE_EXIT", "1")
    begun = []
    with pytest.raises(SystemExit) as stop, capture.Window(tmp_path, start=5, steps=2) as window:
        for parameter in net.parameters() if from_hooks else ():
            parameter.register_post_accumulate_grad_hook(lambda _: window.step())
        for step in range(100):
            begun.append(step)
            net(x).sum().backward()
            if not from_hooks:
                window.step()
    assert (stop.value.code, begun[-1], read(window.path).steps) == (0, 6, [5, 6])


def test_the_variable_leaves_single_calls_sweeps_and_idle_windows_alone(tmp_path, net, x, monkeypatch):
    monkeypatch.setenv("CAPTURE_EXIT", "1")
    assert capture.trace(lambda: net(x), tmp_path, warmup=5).exists()
    assert capture.sweep(lambda _: lambda: net(x), [1], tmp_path, warmup=5)[0].path.exists()
    with capture.Window(start=1, steps=1) as window:
        for _ in range(20):
            window.step()


def test_the_job_goes_on_if_a_rank_never_comes(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ending, "_PATIENCE_S", 0.0)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_get_default_store", torch.distributed.HashStore)
    with capture.Window(tmp_path, start=5, steps=1, ranks=1, exit=True) as window:
        for _ in range(20):
            window.step()
    assert capsys.readouterr().err.count("the job is not ended: not every rank finished 6 steps") == 1


RANKS = """
import atexit, os
import torch.distributed as dist

class Endless(torch.utils.data.IterableDataset):
    def __iter__(self):
        open(f"worker.{os.getpid()}", "w").close()
        while True:
            yield x

def train(rank, **group):
    dist.init_process_group("gloo", rank=rank, world_size=2, **group)
    parallel = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters())
    loader = torch.utils.data.DataLoader(Endless(), num_workers=1, multiprocessing_context="fork")
    try:
        for step, batch in enumerate(loader):
            parallel(batch).sum().backward()
            optimizer.step()
    finally:
        os.write(1, f"rank {rank} step {step} sees {sorted(os.listdir('traces'))}\\n".encode())
        assert "fail" not in sys.argv or rank == 0

def spawned(rank):
    train(rank, init_method=f"file://{os.path.abspath('store')}")

if "RANK" in os.environ:
    atexit.register(os.write, 1, b"atexit\\n")
    train(int(os.environ["RANK"]))
else:
    torch.multiprocessing.start_processes(spawned, nprocs=2, start_method="fork")
    print("the launcher went on")
"""


def is_running(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize(
    ("launcher", "ranks", "start", "last_step"),
    [(TORCHRUN, "0", 2, 10), (TORCHRUN, "all", 6, 7), ([], "1", 2, 10)],
    ids=["torchrun, one rank", "torchrun, all", "the script's own"],
)
def test_all_ranks_end_in_one_step_after_the_traces_are_written(
    tmp_path, python, read, launcher, ranks, start, last_step
):
    (tmp_path / "job.py").write_text(PRELUDE + RANKS)
    options = ["--exit", "--ranks", ranks, "--start-step", start, "--steps", 2]
    done = python(*launcher, "-m", "capture", *options, "job.py", **LOOPBACK)
    files = [f"trace_rank{rank}.pt.trace.json.gz" for rank in ("01" if ranks == "all" else ranks)]
    lines = [f"rank {rank} step {last_step} sees {files}" for rank in (0, 1)]
    assert sorted(done.stdout.splitlines()) == ["atexit"] * (2 if launcher else 0) + lines
    assert "Traceback" not in done.stderr
    for file in files:
        trace = read(tmp_path / "traces" / file)
        assert trace.steps == [start, start + 1]
        assert trace.facts["unprofiled_step_us"] > 0
    workers = [int(path.suffix[1:]) for path in tmp_path.glob("worker.*")]
    assert [is_running(pid) for pid in workers] == [False, False]


@on_linux
@pytest.mark.slow
def test_a_rank_that_fails_on_its_way_out_fails_the_launcher(tmp_path, python):
    (tmp_path / "job.py").write_text(PRELUDE + RANKS)
    done = python("-m", "capture", "--exit", "job.py", "fail", status=1, **LOOPBACK)
    assert "AssertionError" in done.stderr
