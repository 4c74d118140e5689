"""The recording of CUDA graphs' captures, with a graph class for the CPU. test_capture_gpu.py has real ones."""

import base64
import gzip
import json
import time

import pytest
import torch
from torch.profiler import profile, record_function

import capture
from capture.graphs import captures
from capture.profiler import Profiler

NET_RANGES = [
    *(
        f"module/{kind}/layers.{n}{part}"
        for n in "01"
        for kind, part in [("layer", ""), ("norm", ".norm"), ("mlp", ".mlp")]
    ),
    "module/head/head",
]


@pytest.fixture(autouse=True)
def _graphs_without_a_gpu(monkeypatch):
    def call(name):
        def method(self):
            with record_function(name):
                pass

        return method

    calls = {
        "capture_begin": "cudaStreamBeginCapture",
        "capture_end": "cudaStreamEndCapture",
        "replay": "cudaGraphLaunch",
    }
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("Graph", (), {key: call(name) for key, name in calls.items()}))


def captured(work):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    work()
    graph.capture_end()
    return graph


def replay(window, *graphs, steps=5):
    for _ in range(steps):
        for graph in graphs:
            graph.replay()
        window.step()


def names_in(trace, number, prefix):
    events = json.loads(gzip.decompress(base64.b64decode(trace.facts["graph_captures"][number])))["traceEvents"]
    return [e["name"] for e in sorted(events, key=lambda event: event["ts"]) if e["name"].startswith(prefix)]


def test_each_replay_points_to_its_own_capture_and_others_are_left_out(tmp_path, read, net, x):
    with capture.Window(tmp_path, start=3, steps=2, model=net) as window:
        _unused, whole, sine = captured(x.cos), captured(lambda: net(x)), captured(x.sin)
        replay(window, sine, whole)
    trace = read(window.path)
    assert trace.names(("graph/", "cudaGraph")) == ["graph/0", "cudaGraphLaunch", "graph/1", "cudaGraphLaunch"] * 2
    assert list(trace.facts["graph_captures"]) == ["0", "1"]
    assert names_in(trace, "0", ("cudaStream", "aten::")) == [
        "cudaStreamBeginCapture",
        "aten::sin",
        "cudaStreamEndCapture",
    ]
    assert names_in(trace, "1", "module/") == NET_RANGES


def test_a_graph_that_is_captured_again_has_its_latest_work(tmp_path, read, x):
    with capture.Window(tmp_path, start=3, steps=1) as window:
        graph = captured(x.cos)
        graph.capture_begin()
        x.sin()
        graph.capture_end()
        replay(window, graph)
    assert names_in(read(window.path), "0", "aten::") == ["aten::sin"]


def test_a_capture_in_backward_and_in_the_profilers_warm_up_step(tmp_path, read, net, x):
    graphs = []
    with capture.Window(tmp_path, start=1, steps=2, model=net) as window:
        loss = net(x).sum()
        loss.register_hook(lambda _: graphs.append(captured(x.sin)))
        loss.backward()
        replay(window, *graphs)
    trace = read(window.path)
    assert (trace.steps, names_in(trace, "0", "aten::")) == ([1, 2], ["aten::sin"])


def test_a_capture_in_a_traced_step_is_in_the_trace_itself(tmp_path, read, x):
    trace = read(capture.trace(lambda: captured(x.sin).replay(), tmp_path, warmup=0))
    assert trace.names(("cudaStream", "cudaGraph", "graph/")) == [
        "cudaStreamBeginCapture",
        "cudaStreamEndCapture",
        "cudaGraphLaunch",
    ]
    assert "graph_captures" not in trace.facts


def test_the_command_has_module_ranges_for_a_capture_before_the_first_update(run, result):
    run("""
        optimizer = torch.optim.SGD(model.parameters())
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        model(x).sum().backward()
        graph.capture_end()
        for _ in range(8):
            graph.replay()
            optimizer.step()
    """)
    assert (result().steps, names_in(result(), "0", "module/")) == ([3, 4], ["module/mlp/mlp", "module/head/head"])


@pytest.mark.parametrize("warming_up", [False, True])
def test_a_profiler_of_the_jobs_own_is_left_alone(tmp_path, read, x, warming_up):
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1) if warming_up else None
    with capture.Window(tmp_path, start=3, steps=1) as window:
        with profile(schedule=schedule) as own:
            graph = captured(x.sin)
            own.step()
            x.cos()
        replay(window, graph)
    assert "aten::cos" in [event.name for event in own.events()]
    assert "graph_captures" not in read(window.path).facts


@pytest.mark.parametrize("graphs", [True, False])
def test_the_unprofiled_steps_say_that_the_profiler_ran_before_them(tmp_path, read, monkeypatch, x, graphs):
    monkeypatch.setattr(Profiler, "times_armed", 0)  # as in a new process
    with capture.Window(tmp_path, start=10, steps=1, graphs=graphs) as window:
        replay(window, steps=4)
        replay(window, captured(x.sin), steps=7)
    facts = read(window.path).facts
    assert (facts["unprofiled_after_profiler"], "graph_captures" in facts) == (graphs, graphs)
    # Steps 2 to 8, or those after the step with the recording and the next.
    assert len(facts["unprofiled_steps_us"]) == (3 if graphs else 7)


def test_past_the_limit_graphs_are_not_recorded_and_the_user_is_told_once(tmp_path, read, monkeypatch, capsys, x):
    monkeypatch.setattr(captures, "MOST_BYTES", 1)
    with capture.Window(tmp_path, start=3, steps=1) as window:
        replay(window, *[captured(x.sin) for _ in range(3)])
    assert read(window.path).names("graph/") == ["graph/0"]
    assert capsys.readouterr().err.count("has reached its limit") == 1


def test_the_jobs_own_time_in_a_capture_does_not_count_toward_the_limit(tmp_path, read, monkeypatch, x):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def slow():
        now[0] += 2 * captures.MOST_SECONDS
        x.sin()

    with capture.Window(tmp_path, start=3, steps=1) as window:
        replay(window, captured(slow), captured(slow))
    assert read(window.path).names("graph/") == ["graph/0", "graph/1"]


def test_a_failed_capture_raises_the_jobs_error_and_frees_the_profiler(tmp_path, read, monkeypatch, x):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda _: 1 / 0)
    with capture.Window(tmp_path, start=3, steps=1) as window:
        with pytest.raises(ZeroDivisionError):
            captured(x.sin)
        replay(window)
    assert read(window.path).steps == [3]


def test_no_capture_is_recorded_once_the_trace_is_written_or_on_another_rank(tmp_path, monkeypatch, x):
    with capture.Window(tmp_path, start=1, steps=1) as window:
        replay(window)
        monkeypatch.setattr(Profiler, "times_armed", 0)
        captured(x.sin)
    with capture.Window(tmp_path, ranks=1):
        captured(x.sin)
    assert Profiler.times_armed == 0
