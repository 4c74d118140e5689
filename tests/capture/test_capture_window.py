import math
import socket
import sys
import time

import pytest
import torch
from torch.profiler import profile, record_function, schedule

import capture
from capture.profiler import Profiler


def loop(out, count, work=lambda number: torch.ones(2).sum(), **options):
    with capture.Window(out, **options) as window:
        for number in range(count):
            with record_function(f"work {number}"):
                work(number)
            window.step()
    return window


@pytest.mark.parametrize(("start", "steps"), [(0, 1), (1, 2), (5, 3)])
def test_the_trace_holds_the_chosen_steps_and_no_others(tmp_path, read, start, steps):
    trace = read(loop(tmp_path, 12, start=start, steps=steps).path)
    assert trace.steps == list(range(start, start + steps))
    assert trace.names("work") == [f"work {number}" for number in trace.steps]
    for step, work in zip(trace.named("ProfilerStep"), trace.named("work"), strict=True):
        assert step["ts"] <= work["ts"] <= work["ts"] + work["dur"] <= step["ts"] + step["dur"]


def test_one_file_is_left_and_the_next_commands_are_printed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    loop("my traces", 3, start=1, steps=1, label="a/b c")
    assert [path.name for path in (tmp_path / "my traces").iterdir()] == ["a_b_c.pt.trace.json.gz"]
    printed = capsys.readouterr()
    assert "analyze 'my traces/a_b_c.pt.trace.json.gz'" in printed.err
    assert "ui.perfetto.dev" in printed.err
    assert printed.out == ""


def test_the_header_names_neither_host_nor_folder(tmp_path, read):
    trace = read(loop(tmp_path, 1, start=0, steps=1).path)
    assert trace.header["traceName"] == "trace.pt.trace.json.gz"
    assert f'"{socket.gethostname()}"' not in trace.text
    assert str(tmp_path) not in trace.text


def test_later_runs_keep_every_trace_and_the_last_one_for_a_diff(tmp_path, read, capsys):
    for start in range(4):
        path = loop(tmp_path, 5, start=start, steps=1).path
    places = ["older/1", "older/2", "previous", "."]
    assert [read(tmp_path / place / path.name).steps for place in places] == [[0], [1], [2], [3]]
    assert f"analyze diff {tmp_path}/previous/" in capsys.readouterr().err


def test_a_loop_that_ends_early_leaves_its_finished_steps(tmp_path, read, capsys):
    assert read(loop(tmp_path, 4, start=2, steps=5).path).steps == [2, 3]
    assert "after 2 of its 5 steps" in capsys.readouterr().err


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_loop_that_raises_leaves_its_trace_and_the_errors_type(tmp_path, read, net, x, error):
    def work(number):
        net(x)
        if number == 3:
            raise error

    with pytest.raises(error):
        loop(tmp_path, 9, work, start=2, steps=5, model=net)
    trace = read(tmp_path / "trace.pt.trace.json.gz")
    assert (trace.steps, trace.names("work"), len(trace.named("unfinished step"))) == ([2], ["work 2", "work 3"], 1)
    assert trace.facts["stopped_by"] == error.__name__


def test_work_is_kept_when_step_is_never_called(tmp_path, read, net, x):
    with capture.Window(tmp_path, start=0) as window:
        net(x)
    assert len(read(window.path).named("aten::mm")) == 5


@pytest.mark.parametrize("count", [0, 3, 4, 5])
def test_a_window_never_reached_says_so_and_frees_the_profiler(tmp_path, capsys, read, count):
    assert loop(tmp_path, count, start=5).path is None
    assert f"ended after {count} step(s), and the window starts at step 5" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    assert read(loop(tmp_path, 2, start=1, steps=1).path).steps == [1]


def test_without_a_folder_nothing_is_hooked_or_profiled(net, capsys):
    def work(_):
        assert not torch.autograd._profiler_enabled()
        assert not hasattr(torch.nn.Module._call_impl, "__wrapped__")

    assert loop(None, 3, work, start=0, model=net).path is None
    assert capsys.readouterr().err == ""


def test_the_environment_fills_in_what_arguments_leave_out(tmp_path, monkeypatch, read):
    for name, value in {"OUT": tmp_path, "START": 2, "STEPS": 4, "MEMORY": 0, "SHAPES": "off"}.items():
        monkeypatch.setenv(f"CAPTURE_{name}", str(value))
    trace = read(loop(None, 9, steps=2).path)
    assert trace.steps == [2, 3]
    assert trace.facts["options"] == {
        "shapes": False,
        "memory": False,
        "stacks": False,
        "modules": False,
        "graphs": True,
        "syncs": False,
        "lines": True,
    }


@pytest.mark.parametrize(
    ("option", "sign", "default"),
    [("shapes", '"Input Dims"', True), ("memory", '"[memory]"', True), ("stacks", '"python_function"', False)],
)
def test_each_option_reaches_the_profiler(tmp_path, read, option, sign, default):
    assert (sign in read(loop(tmp_path, 1, start=0, steps=1).path).text) == default
    assert (sign in read(loop(tmp_path, 1, start=0, steps=1, **{option: not default}).path).text) != default


@pytest.mark.parametrize(("ranks", "traced"), [(None, False), (2, True), ("0,2", True), ([1, 3], False), ("all", True)])
def test_only_chosen_ranks_write(tmp_path, monkeypatch, ranks, traced):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    loop(tmp_path, 1, start=0, steps=1, ranks=ranks)
    assert [path.name for path in tmp_path.iterdir()] == ["trace_rank2.pt.trace.json.gz"] * traced


def test_a_rank_that_does_not_exist_is_reported(tmp_path, capsys):
    loop(tmp_path, 1, start=0, ranks=3)
    assert "there is no rank 3" in capsys.readouterr().err


def test_facts_describe_the_run(tmp_path, read, net):
    net.head.requires_grad_(False)
    options = {"tokens_per_step": torch.tensor(96), "samples_per_step": 3, "size": 32.0, "label": "small"}
    path = loop(tmp_path, 1, start=0, steps=1, model=net, **options).path
    assert path.name == "small_32.pt.trace.json.gz"
    facts = read(path).facts
    facts.pop("compiler", None)  # about the whole process, in which other tests compile
    del facts["settings"]  # they have tests of their own
    del facts["recorded_at"], facts["commit"], facts["is_dirty"]  # see test_capture_checkout.py
    assert facts == {
        "format": 1,
        "torch_version": torch.__version__,
        "device": "cpu",
        "rank": None,
        "world_size": None,
        "parameters": 576,
        "trainable_parameters": 576 - 32,
        "tokens_per_step": 96,
        "samples_per_step": 3,
        "size": 32,
        "label": "small",
        "peak_allocated_bytes": None,
        "peak_reserved_bytes": None,
        "allocator": None,
        "unprofiled_step_us": None,
        "unprofiled_steps_us": [],
        "unprofiled_after_profiler": None,
        "options": {
            "shapes": True,
            "memory": True,
            "stacks": False,
            "modules": True,
            "graphs": True,
            "syncs": False,
            "lines": True,
        },
        "user": {},
        "stopped_by": None,
    }


def test_any_metadata_leaves_valid_json(tmp_path, read):
    text = 'a "quote", a \\, a\nnewline, é, and "host_name": "x"'
    circle = []
    circle.append(circle)
    given = {text: text, (1, 2): [math.nan, torch.arange(2)], "dtype": torch.int8, "circle": circle, "lone": "\ud800"}
    assert read(loop(tmp_path, 9, start=0, steps=1, metadata=given).path).facts["user"] == {
        text: text,
        "(1, 2)": ["nan", [0, 1]],
        "dtype": "torch.int8",
        "circle": ["..."],
        "lone": "?",
    }


@pytest.mark.parametrize(
    ("start", "count", "timed"),
    [
        (7, 20, [2, 3, 4, 5]),  # not the first two, nor the one that warms the profiler
        (20, 21, list(range(9, 19))),  # the last ten
        (3, 20, [6, 7, 8, 9, 10]),  # none before the window, so five after it
        (3, 8, [6, 7]),
        (3, 6, []),
    ],
)
def test_only_steady_steps_without_the_profiler_are_timed(tmp_path, read, monkeypatch, start, count, timed):
    monkeypatch.setattr(Profiler, "times_armed", 0)  # as in a new process
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def take_a_second_per_step_number(number):
        now[0] += number

    trace = read(loop(tmp_path, count, take_a_second_per_step_number, start=start, steps=1).path)
    assert trace.facts["unprofiled_steps_us"] == [number * 1e6 for number in timed]
    assert trace.facts["unprofiled_step_us"] == ((timed[0] + timed[-1]) / 2 * 1e6 if timed else None)
    assert trace.facts["unprofiled_after_profiler"] == (timed[0] > start if timed else None)
    assert trace.steps == [start]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"start": -1}, ValueError, "start must be a whole number of 0 or more"),
        ({"steps": 0}, ValueError, "steps must be a whole number of 1 or more"),
        ({"ranks": "first"}, ValueError, "ranks must be 'all' or rank numbers"),
        ({"tokens_per_step": math.nan}, ValueError, "tokens_per_step must be a number above 0"),
        ({"model": print}, TypeError, "model must be a torch.nn.Module"),
        ({"with_stack": True}, TypeError, "unknown option 'with_stack'; the options are .*stacks"),
    ],
)
def test_bad_arguments_fail_before_the_first_step(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        capture.Window(tmp_path, **options)


def test_a_bad_variable_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTURE_STEPS", "three")
    with pytest.raises(ValueError, match="CAPTURE_STEPS is 'three'; set it to a whole number"):
        capture.Window(tmp_path)


def test_a_bad_folder_fails_before_the_first_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot write traces to"):
        loop(tmp_path / "file", 0)


def test_step_needs_the_with_block(tmp_path):
    with pytest.raises(RuntimeError, match="outside the window"):
        capture.Window(tmp_path).step()


def test_a_failed_write_spares_the_loop_and_the_older_trace(tmp_path, read, capsys):
    older = loop(tmp_path, 1, start=0, steps=1).path
    (tmp_path / "previous").touch()
    done = []
    assert loop(tmp_path, 5, done.append, start=1, steps=1).path is None
    assert "could not write" in capsys.readouterr().err
    assert (done, read(older).steps) == ([0, 1, 2, 3, 4], [0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["previous", older.name]


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
def test_a_write_that_fails_in_the_profilers_library_has_its_cause_and_leaves_no_cut_trace(tmp_path, python):
    script = """
import capture, resource, torch
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
print(capture.trace(lambda: [torch.ones(2) for _ in range(200)], "traces"))
"""
    done = python("-c", script)
    assert (done.stdout, list((tmp_path / "traces").iterdir())) == ("None\n", [])
    assert "File too large" in done.stderr


def test_a_bad_category_fails_before_the_first_step(tmp_path, net):
    with pytest.raises(ValueError, match="the category of layers is 'a/b'"):
        loop(tmp_path, 0, model=net, modules=lambda *_: "a/b")


def test_a_profiler_that_is_warming_up_is_left_alone(tmp_path, capsys):
    with (
        capture.Window(tmp_path, start=2) as window,
        profile(schedule=schedule(wait=0, warmup=2, active=1, repeat=1)) as other,
    ):
        for _ in range(3):
            torch.ones(1)
            window.step()
            other.step()
    assert (window.path, [event.name for event in other.events()].count("aten::ones")) == (None, 1)
    assert "another profiler is running" in capsys.readouterr().err


def test_another_profiler_is_left_running(tmp_path, capsys):
    with profile() as other:
        assert loop(tmp_path, 3, start=1).path is None
    assert "another profiler is running" in capsys.readouterr().err
    assert sum(event.name.startswith("work") for event in other.events()) == 3


@pytest.mark.parametrize(("begins", "kept"), [(1, None), (3, [2])], ids=["in_the_warm_up", "in_the_window"])
def test_the_window_gives_way_to_a_profiler_that_begins_later(tmp_path, read, capsys, begins, kept):
    with capture.Window(tmp_path, start=2) as window:
        for number in range(6):
            if number == begins:
                with profile() as other, record_function("the job's own"):
                    pass
            window.step()
    assert [event.name for event in other.events() if event.name.startswith(("the", "Profiler"))] == ["the job's own"]
    assert (window.path and read(window.path).steps) == kept
    assert "a profiler of its own" in capsys.readouterr().err


def test_trace_warms_and_then_records_each_call_as_a_step(tmp_path, read):
    profiled = []
    path = capture.trace(lambda: profiled.append(torch.autograd._profiler_enabled()), tmp_path, warmup=4, calls=2)
    assert profiled == [False] * 4 + [True] * 2
    assert read(path).steps == [4, 5]
