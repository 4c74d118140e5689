"""Markers that look cut short or empty and are steps, and time between markers that is none. Times are microseconds."""

import pytest

from tests.builders import TraceBuilder, by, codes
from tests.link.test_steps import WHOLE, marked, run_step, step_figures


def test_of_two_markers_a_last_one_without_the_update_accumulates_gradients(tmp_path):
    result = marked(WHOLE, WHOLE[:2]).load(tmp_path)
    assert (step_figures(result), codes(result)) == ((2, 10_000), [])


@pytest.mark.parametrize(("last", "steps"), [(["embed", "attend"], 2), (["embed", "shortcut"], 3)])
def test_a_smaller_last_step_is_cut_only_if_it_is_how_the_others_begin(tmp_path, last, steps):
    trace, usual = TraceBuilder(), ["embed", "attend", "mix", "project"]
    for number, kernels in enumerate([usual, usual, last]):
        with trace.inside(f"ProfilerStep#{number}"):
            for kernel in kernels:
                trace.run("aten::add", kernel)
    assert trace.load(tmp_path).summary["steps"] == steps


def test_a_last_step_that_lost_only_its_kernels_is_whole(tmp_path):
    trace = marked(WHOLE, WHOLE, WHOLE)
    for kernel in [event for event in trace.events if event["cat"] == "kernel"][-2:]:
        trace.events.remove(kernel)
    assert step_figures(trace.load(tmp_path)) == (3, 10_000)


def test_a_step_in_the_middle_that_works_only_on_the_cpu_counts(tmp_path):
    trace = TraceBuilder()
    for number in range(3):
        trace.step(number, number * 10_000, 10_000)
    run_step(trace, 0, 0)
    trace.op("aten::sort", 10_001, 9000)
    run_step(trace, 20_000, 2)
    assert step_figures(trace.load(tmp_path)) == (3, 10_000)


@pytest.mark.parametrize(("markers", "numbers"), [([4, 5, 6, 7], [4, 5, 6, 7]), ([4, 5, 4, 5], [0, 1, 2, 3])])
def test_the_time_between_two_runs_of_the_profiler_is_in_no_step(tmp_path, markers, numbers):
    trace = TraceBuilder()
    for index, start in enumerate([0, 10_000, 500_000, 510_000]):
        trace.step(markers[index], start, 10_000)
        run_step(trace, start, index)
    walls = by(trace.load(tmp_path), "steps", "step", "wall_us")
    assert walls == dict.fromkeys(numbers, 10_000) | {None: 480_000}


def test_a_match_of_the_pattern_inside_another_is_no_step_of_its_own(tmp_path):
    trace = TraceBuilder()
    for number in range(3):
        trace.range("request", number * 5000, 5000)
        trace.range("request: decode", number * 5000 + 3500, 1000)
        run_step(trace, number * 5000, number, ["forward"])
    assert step_figures(trace.load(tmp_path, step_pattern="request")) == (3, 5000)
