import shutil
import textwrap
from pathlib import Path

import pytest
import torch

import capture
from tests.capture.scripts import PRELUDE

TRAINING = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
for _ in range(8):
    for _ in range(2):
        model(x).sum().backward()
    optimizer.step()
    schedule.step()
"""


def test_steps_come_from_the_optimizer_and_the_model_is_found(run, result):
    assert run("teacher = nn.Linear(99, 99)\n" + TRAINING).exit_code == 0
    trace = result()
    assert trace.steps == [3, 4]
    assert trace.facts["parameters"] == 4 * 4 + 4 + 4 * 2 + 2
    assert trace.names("module/") == ["module/mlp/mlp", "module/head/head"] * 4
    for step, update in zip(trace.named("ProfilerStep"), trace.named("Optimizer.step"), strict=True):
        assert step["ts"] < update["ts"] < update["ts"] + update["dur"] < step["ts"] + step["dur"]


def test_two_optimizers_make_one_step(run, result):
    run("""
        optimizers = [torch.optim.SGD(part.parameters()) for part in model]
        for number in range(8):
            with torch.profiler.record_function(f"work {number}"):
                model(x).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    """)
    assert result().names(("work", "Optimizer.step")) == [
        name for number in (3, 4) for name in (f"work {number}", *["Optimizer.step#SGD.step"] * 2)
    ]


def test_evaluation_before_training_does_not_take_the_window(run, result):
    run("for _ in range(4): model(x)\n" + TRAINING)
    assert len(result().named("Optimizer.step")) == 2


def test_inference_steps_on_the_largest_module_called(run, result):
    script = """
        encoder = nn.Linear(4, 4)
        for _ in range(8):
            nn.Softmax(-1)(model(encoder(x)))
    """
    assert run(script, "--start 3 --steps 2 --stacks job.py").exit_code == 0
    assert result().steps == [3, 4]
    assert result().names("module/") == ["module/mlp/mlp", "module/head/head"] * 2
    assert len(result().named("nn.Module: Linear")) == 6


def test_a_larger_module_called_after_the_window_changes_nothing(run, result):
    assert run("for _ in range(5): model(x)\nnn.Linear(4, 99)(x)").exit_code == 0
    assert result().facts["parameters"] == 30


@pytest.mark.parametrize("target", ["job.py", "-m job"])
def test_the_script_gets_its_own_arguments(run, result, target):
    options = "--start 1 --metadata commit=a=b --tokens-per-step 6"
    done = run(TRAINING + "print(__name__, sys.argv[1:])", f"{options} {target} --steps 9 -m --help")
    assert done.stdout == "__main__ ['--steps', '9', '-m', '--help']\n"
    assert (result().steps, result().facts["user"], result().facts["tokens_per_step"]) == (
        [1, 2, 3],
        {"commit": "a=b"},
        6,
    )


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(7)", 7), ("sys.exit()", 0), ("1 / 0", 1)])
def test_the_exit_status_is_the_scripts_and_the_trace_is_kept(run, result, ending, status):
    assert run(TRAINING + ending, "--start 6 --steps 9 job.py").exit_code == status
    assert result().steps == [6, 7]


def test_a_rank_that_never_appeared_is_reported(run):
    assert run(TRAINING, "--ranks 3 job.py").stderr.count("there is no rank 3") == 1


@pytest.mark.parametrize(
    ("ending", "stopped_by"),
    [
        ("raise MemoryError", "MemoryError"),
        ("sys.exit(3)", "SystemExit"),
        ("sys.exit(0)", None),
        ("try: 1 / 0\nexcept Exception: sys.exit(1)", "ZeroDivisionError"),
    ],
)
def test_the_trace_says_what_ended_the_job_in_its_first_step(run, result, ending, stopped_by):
    done = run(f"{TRAINING}model(x)\n{ending}", "--start 8 job.py")
    assert (result().steps, result().facts["stopped_by"]) == ([], stopped_by)
    assert (f"ended with {stopped_by} after 0 of its 3 steps" in done.stderr) == bool(stopped_by)


@pytest.mark.parametrize(("steps", "step"), [("torch.optim.SGD(model.parameters())", 0), (TRAINING, 8)])
def test_a_crash_before_the_window_is_named_and_gets_no_advice(run, steps, step):
    done = run(f"{steps}\nraise MemoryError", "--start 20 job.py")
    assert isinstance(done.error, MemoryError)
    assert (
        done.stderr
        == f"capture: no trace was written: the run ended with MemoryError in step {step}, before any traced work\n"
    )


@pytest.mark.parametrize("method", ["prepare_trace", "start_trace", "stop_trace", "export_chrome_trace"])
def test_an_error_of_the_profiler_does_not_reach_the_job(run, monkeypatch, result, method):
    original = getattr(torch.profiler.profile, method)

    def fail(*arguments):
        if method == "stop_trace":
            original(*arguments)
        monkeypatch.setattr(torch.profiler.profile, method, original)
        raise AssertionError("in the profiler")

    monkeypatch.setattr(torch.profiler.profile, method, fail)
    done = run(TRAINING + "print('ran')")
    assert (done.stdout, done.error, done.stderr.count("in the profiler")) == ("ran\n", None, 1)
    assert (run(TRAINING).exit_code, result().steps) == (0, [3, 4])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (TRAINING, "ended after 8 step(s), and the window starts at step 20"),
        ("x + 1", "no module with parameters was called"),
        ("torch.optim.SGD(model.parameters()); model(x)", "optimizer never stepped"),
    ],
)
def test_never_reaching_the_window_is_a_failure_with_a_reason(run, body, message):
    done = run(body, "--start 20 job.py")
    assert done.exit_code == 1
    assert message in done.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("missing.py", "no script named missing.py"),
        ("-m missing", "no module named missing"),
        ("--ranks first job.py", "ranks must be"),
        ("--metadata key job.py", "KEY=VALUE"),
        ("--out job.py job.py", "cannot write traces to job.py"),
    ],
)
def test_bad_usage_stops_before_the_script_runs(run, command, message):
    done = run("print('ran')", command)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


def test_a_copied_folder_runs_a_script_without_the_rest_of_the_project(tmp_path, python, result):
    shutil.copytree(Path(capture.__file__).parent, tmp_path / "capture")
    report = "own = sys.modules['_kinetoscope_capture']\n"
    report += "print(own.__file__, {'analyze', 'polars', 'orjson', 'rich'} & set(sys.modules))"
    (tmp_path / "job.py").write_text(PRELUDE + TRAINING + report)
    done = python("-m", "capture", "--start", "3", "job.py", PYTHONPATH="")
    assert done.stdout == f"{tmp_path / 'capture' / '__init__.py'} set()\n"
    assert result().steps == [3, 4, 5]


def test_importing_capture_adds_only_the_standard_library_to_torch(python):
    script = """
        import sys, torch
        before = set(sys.modules)
        from capture import *
        added = set(sys.modules) - before
        packages = {name.partition(".")[0] for name in added}
        print(packages - sys.stdlib_module_names - {"torch"}, "torch._dynamo" in added)
    """
    assert python("-c", textwrap.dedent(script)).stdout == "{'capture'} False\n"


def test_the_model_is_let_go_once_the_window_is_over(tmp_path, run):
    done = run("""
    import gc, weakref
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(20):
        model(x).sum().backward()
        optimizer.step()
    left = weakref.ref(model)
    del model, optimizer
    gc.collect()
    print("alive" if left() else "freed")
    """)
    assert (done.exit_code, done.stdout.split()[-1]) == (0, "freed")
    assert len(list(tmp_path.glob("traces/*.gz"))) == 1
