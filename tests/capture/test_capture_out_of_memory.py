"""Jobs that run out of memory, on a stand-in for the allocator. test_capture_gpu.py has the real one."""

import gc
import signal
import sys
import textwrap
import weakref
from collections import Counter

import pytest
import torch

import capture
from capture.out_of_memory import observer, watch
from tests.capture.pretend_gpu import CACHED, OUTSIDE, TOTAL
from tests.capture.scripts import PRELUDE

OutOfMemoryError = torch.cuda.OutOfMemoryError
# Steps 3 and 4 are traced. In the given step, the first request of the given op fails.
TRAINING = """
gpu = torch.utils._python_dispatch._get_current_dispatch_mode()
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(torch.ones(36, 4), batch_size=3)
def train(step, batch):
    gpu.refuses = lambda op, size: (step, op) == {}
    loss = nn.functional.cross_entropy(model(batch), torch.zeros(3, dtype=torch.long))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LOOP = """
for step, batch in enumerate(loader):
    train(step, batch)
"""
MESSAGE = (
    "CUDA out of memory. Tried to allocate 2.50 GiB. GPU 0 has a total capacity of 8.00 GiB of which 1.00 GiB is free."
)


def job(step, op, rest=LOOP):
    return TRAINING.format((step, op)) + textwrap.dedent(rest)


def line_of(tmp_path, text, function):
    lines = (tmp_path / "job.py").read_text().splitlines()
    return f"job.py:{next(number for number, line in enumerate(lines, 1) if text in line)} in {function}"


def totals(blocks):
    sums = Counter()
    for _, size, kind, *_ in blocks:
        sums[kind] += size
    return sums


@pytest.mark.parametrize(
    ("step", "traced_steps", "stopped_by"),
    [
        (0, [], "OutOfMemoryError"),
        (1, [], "OutOfMemoryError"),
        (2, [], "OutOfMemoryError"),  # the profiler is warming up
        (4, [3], "OutOfMemoryError"),
        (5, [3, 4], None),  # steps are being timed
        (11, [3, 4], None),
    ],
)
def test_each_step_leaves_a_file(gpu, run, result, tmp_path, step, traced_steps, stopped_by):
    done = run(job(step, "addmm"))
    assert (done.exit_code, type(done.error)) == (1, OutOfMemoryError)
    assert "read it:     analyze traces/trace.pt.trace.json.gz" in done.stderr
    assert "no trace was written" not in done.stderr
    assert [path.name for path in (tmp_path / "traces").iterdir()] == ["trace.pt.trace.json.gz"]
    trace = result()
    failure, allocated = trace.facts["out_of_memory"], sum(gpu.at_failure.values())
    assert (trace.steps, trace.facts["stopped_by"], trace.facts["parameters"]) == (traced_steps, stopped_by, 30)
    assert ("before" in trace.facts["memory"], trace.facts["memory"]["trainable_bytes"]) == (step > 2, 120)
    assert {address: size for address, size, *_ in failure["blocks"]} == gpu.at_failure
    sums = totals(failure.pop("blocks"))
    assert (sums["parameters"], sums["optimizer_state"]) == (120, 2 * 120 + 4 * 4 if step else 0)
    assert len(failure.pop("allocated_after_steps")) == step
    assert (failure.pop("earlier_peak_bytes") is None) == (step == 0)
    assert failure == {
        "step": step,
        "is_setup": False,
        "is_traced": step == 4,
        "is_exact": True,
        "requested_bytes": 3 * 4 * 4,
        "allocated_bytes": allocated,
        "reserved_bytes": allocated + CACHED,
        "free_bytes": TOTAL - OUTSIDE - CACHED - allocated,
        "total_bytes": TOTAL,
        "largest_free_bytes": CACHED,
        "phase": "forward",
        "op": "Linear.forward",
        "module": "mlp",
        "line": line_of(tmp_path, "cross_entropy", "train"),
        "inputs": [[[3, 4], "float32"]],
        "batch_size": 3,
        "frameworks": [],
    }


def test_a_file_from_before_the_window_is_a_trace(gpu, run, result):
    run(job(0, "addmm"))
    trace, allocated = result(), sum(gpu.at_failure.values())
    assert trace.names("") == ["unfinished step"]
    assert trace.facts.keys() >= {"recorded_at", "commit", "is_dirty"}
    (event,) = [event for event in trace.header["traceEvents"] if event["ph"] == "i"]
    sizes = {"Bytes": 48, "Total Allocated": allocated, "Total Reserved": allocated + CACHED}
    assert (event["name"], event["args"]) == ("[OutOfMemory]", {**sizes, "Device Id": 0, "Device Type": 1})
    assert trace.header["deviceProperties"] == [
        {"id": 0, "name": "Pretend", "totalGlobalMem": TOTAL, "computeMajor": 9, "computeMinor": 0, "numSms": 132}
    ]


@pytest.mark.parametrize(
    ("op", "place", "text"),
    [
        pytest.param(
            "_log_softmax",
            ("forward", "cross_entropy", None),
            "cross_entropy",
            marks=pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "data"), reason="torch is too old"),
        ),
        ("mm", ("backward", "AddmmBackward0", "head"), "loss.backward"),
        ("zeros_like", ("optimizer", "_init_group", None), "optimizer.step"),
    ],
)
def test_the_phase_the_op_and_the_line(gpu, run, result, tmp_path, op, place, text):
    run(job(0, op))
    failure = result().facts["out_of_memory"]
    assert (failure["phase"], failure["op"], failure["module"]) == place
    assert (failure["step"], failure["line"]) == (0, line_of(tmp_path, text, "train"))


def test_a_model_that_does_not_load_fails_before_any_step(gpu, run, result):
    gpu.refuses = lambda op, size: size == 400
    assert "ran out of GPU memory before step 0" in run("nn.Linear(10, 10)").stderr
    failure = result().facts["out_of_memory"]
    assert [failure[key] for key in ("step", "is_setup", "phase", "op")] == [None, True, None, "Linear.__init__"]
    assert totals(failure["blocks"])["parameters"] == 120


def test_clipping_the_first_gradients_is_in_step_0_and_in_no_phase(gpu, net, x, tmp_path, read):
    with pytest.raises(OutOfMemoryError), capture.Window(tmp_path) as window:
        net(x).sum().backward()
        gpu.refuses = lambda op, size: True
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1)
    failure = read(window.path).facts["out_of_memory"]
    assert [failure[key] for key in ("step", "is_setup", "phase")] == [0, False, None]


def test_an_allocator_without_statistics_does_not_stop_the_job(gpu, tmp_path, read, monkeypatch):
    def refuse():
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    monkeypatch.setattr(watch, "main_gpu", refuse)
    assert read(capture.trace(lambda: torch.ones(1), tmp_path, warmup=2)).steps == [2]


def test_a_leak_shows_in_the_last_steps(gpu, net, x, tmp_path, read):
    kept, held = [], gpu.allocated()
    with pytest.raises(OutOfMemoryError), capture.Window(tmp_path, start=1, steps=1) as window:
        gpu.refuses = lambda op, size: len(kept) == 30
        while True:
            kept.append(torch.ones(25))
            window.step()
    failure = read(window.path).facts["out_of_memory"]
    assert (failure["step"], failure["earlier_peak_bytes"]) == (30, gpu.peak)
    assert failure["allocated_after_steps"] == [held + 100 * steps for steps in range(15, 31)]


def test_a_script_without_an_optimizer_has_no_count_of_steps_after_its_window(gpu, run, result):
    run("""
        for _ in range(20):
            model(x)
        torch.utils._python_dispatch._get_current_dispatch_mode().refuses = lambda op, size: True
        model(x)
    """)
    failure = result().facts["out_of_memory"]
    assert (failure["step"], failure["is_setup"], failure["allocated_after_steps"]) == (None, False, [])


@pytest.mark.parametrize("handler", ["raise ValueError('failed') from error", "sys.exit(3)", "{}[0]"])
def test_an_error_that_is_passed_on_is_explained_as_it_was_when_raised(gpu, run, result, handler):
    rest = f"""
        try:
            train(0, x)
        except RuntimeError as error:
            model.to("meta")  # as Lightning moves it to the host
            {handler}
    """
    assert run(job(0, "mm", rest)).exit_code == (3 if "exit" in handler else 1)
    assert totals(result().facts["out_of_memory"]["blocks"])["parameters"] == 120


@pytest.mark.parametrize("ending", ["pass", "sys.exit(0)", "raise KeyboardInterrupt", "raise ValueError"])
def test_a_job_that_goes_on_inside_its_handler_is_left_alone(gpu, run, result, ending):
    rest = f"""
        try:
            train(0, x)
        except torch.cuda.OutOfMemoryError:
            for step in range(1, 8):
                train(step, x)
            {ending}
    """
    assert "memory" not in run(job(0, "mm", rest)).stderr
    assert (result().steps, "out_of_memory" in result().facts) == ([3, 4], False)


def test_a_caught_error_keeps_nothing_alive_and_says_nothing(gpu, net, x, tmp_path, capsys):
    with capture.Window(tmp_path):
        held, hidden = gpu.allocated(), net.layers[0](x)
        reference, gpu.refuses = weakref.ref(hidden), lambda op, size: op == "gelu"
        gc.disable()
        try:
            net(hidden)
        except OutOfMemoryError:
            del hidden
        gc.enable()
        assert (reference(), gpu.allocated(), capsys.readouterr().err) == (None, held, "")
    assert (list(tmp_path.iterdir()), observer.listeners) == ([], [])


def test_a_job_that_often_catches_it_pays_for_few_censuses(gpu, net, x, tmp_path, read, monkeypatch):
    censuses, take_census = [], watch.take_census
    monkeypatch.setattr(watch, "take_census", lambda *given: censuses.append(1) or take_census(*given))
    monkeypatch.setattr(watch, "_ALLOWANCE_S", 1e-6)
    gpu.refuses = lambda op, size: op == "gelu"
    with pytest.raises(OutOfMemoryError), capture.Window(tmp_path) as window:
        for _ in range(5):
            with pytest.raises(OutOfMemoryError):
                net(x)
        assert len(censuses) == 1
        net(x)
    failure = read(window.path).facts["out_of_memory"]
    assert (failure["module"], totals(failure["blocks"])["parameters"]) == ("layers.0.mlp.1", 576 * 4)


def test_without_an_observer_the_sizes_are_those_of_the_message(gpu, run, result):
    gpu.has_observers = False
    run(job(1, "mm"))
    failure = result().facts["out_of_memory"]
    sizes = [failure[f"{name}_bytes"] for name in ("requested", "allocated", "reserved", "free", "largest_free")]
    assert sizes == [48, 1.5 * 2**20, 2 * 2**20, 3 * 2**20, None]
    assert (failure["is_exact"], failure["phase"], totals(failure["blocks"])["parameters"]) == (False, "backward", 120)


@pytest.mark.parametrize(
    ("error", "requested"),
    [(OutOfMemoryError(MESSAGE), 2.5 * 2**30), (RuntimeError("CUDA error: out of memory\nMore advice"), None)],
)
def test_an_error_that_the_allocator_did_not_report_is_not_taken_for_an_earlier_one(
    gpu, net, x, tmp_path, read, error, requested
):
    gpu.refuses = lambda op, size: op == "gelu"
    with pytest.raises(type(error)), capture.Window(tmp_path) as window:
        with pytest.raises(OutOfMemoryError):
            net(x)
        raise error
    failure = read(window.path).facts["out_of_memory"]
    assert (failure["requested_bytes"], failure["is_exact"]) == (requested, False)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError(f"rank 1 failed:\n{MESSAGE}")])
def test_other_errors_leave_no_file(tmp_path, error):
    with pytest.raises(type(error)), capture.Window(tmp_path):
        raise error
    assert list(tmp_path.iterdir()) == []


def test_a_sweep_goes_on_without_a_file(gpu, tmp_path):
    def build(_):
        gpu.refuses = lambda op, size: len(builds) == 2
        builds.append(1)
        return lambda: torch.ones(2)

    builds = []
    assert capture.sweep(build, [1], tmp_path)[0].out_of_memory
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.csv"]


def test_a_rank_that_was_not_chosen_leaves_its_file(gpu, run, tmp_path, read, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    run(job(7, "mm"))
    trace = read(tmp_path / "traces" / "trace_rank1.pt.trace.json.gz")
    assert (trace.facts["out_of_memory"]["step"], trace.header["distributedInfo"]) == (7, {"rank": 1, "world_size": 2})


@pytest.mark.slow
def test_spawned_ranks_leave_their_files(tmp_path, python, read):
    script = f"""
def rank(number):
    import time, torch.distributed as dist
    dist.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=number, world_size=2)
    dist.barrier()
    try:
        raise torch.cuda.OutOfMemoryError({MESSAGE!r})
    finally:
        dist.destroy_process_group()
if __name__ == "__main__":
    import signal
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # inherited, so that the slower rank gets to fail too
    torch.multiprocessing.spawn(rank, nprocs=2)
"""
    (tmp_path / "job.py").write_text(PRELUDE + script)
    assert "left no trace" not in python("-m", "capture", "job.py", status=1).stderr
    paths = sorted((tmp_path / "traces").iterdir())
    assert [(read(path).facts["rank"], read(path).facts["out_of_memory"]["requested_bytes"]) for path in paths] == [
        (0, 2.5 * 2**30),
        (1, 2.5 * 2**30),
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="sends a signal")
def test_sigterm_waits_for_the_file(tmp_path, monkeypatch):
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.extend(path.name for path in tmp_path.iterdir()))
    monkeypatch.setattr("os.fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    try:
        with pytest.raises(OutOfMemoryError), capture.Window(tmp_path):
            raise OutOfMemoryError(MESSAGE)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == ["trace.pt.trace.json.gz"]


@pytest.mark.slow
def test_the_job_ends_as_it_would_without_capture(tmp_path, python, result):
    (tmp_path / "job.py").write_text(
        f"{PRELUDE}\nprint(model(x).shape)\nraise torch.cuda.OutOfMemoryError({MESSAGE!r})"
    )
    plain, captured = python("job.py", status=1), python("-m", "capture", "job.py", status=1)
    assert (captured.stdout, captured.stderr.split("\n", 2)[2]) == (plain.stdout, plain.stderr)
    assert (result().facts["memory"], result().facts["out_of_memory"]["blocks"]) == (None, None)


def test_the_frameworks_that_the_error_passed_through(gpu, run, result):
    loop = """
    import types
    types.FunctionType((lambda step, train: train(*step)).__code__, {"__name__": "transformers.trainer"})((0, x), train)
    """
    run(job(0, "addmm", loop))
    assert result().facts["out_of_memory"]["frameworks"] == ["trainer"]


@pytest.mark.parametrize("step", [0, 2, 4, 11])
def test_analyze_explains_the_file(gpu, run, analyze, step):
    run(job(step, "addmm"))
    report = analyze("traces")
    assert report["summary"]["verdict"].startswith(f"Out of memory in step {step}")
    assert report["tables"]["findings"][0]["code"] == "out_of_memory"
    held = {row["kind"]: row["at_failure_bytes"] for row in report["tables"]["memory_kinds"]}
    assert held["parameters"] == 30 * 4
