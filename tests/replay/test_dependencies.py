"""Predictions against the same program, changed and run again on a simulated machine. Times are microseconds."""

from statistics import median

import pytest

from tests.builders import AUTOGRAD, TraceBuilder, codes
from tests.replay.machine import STREAMS, Machine, random_program, steady_step, traced

MAIN, SIDE = 7, 13
CHANGES = [
    {side: {name: factor}}
    for side, names in (("gpu", STREAMS), ("host", ("prepare", "log")))
    for name in names
    for factor in (0.25, 2)
]


def predicted(result, gpu=None, host=None):
    factors = ({f"range:{name}": factor for name, factor in (side or {}).items()} for side in (gpu, host))
    return result.whatif(**dict(zip(("gpu", "host"), factors, strict=True))).summary["predicted_step_us"]


def errors(tmp_path, program, records, changes=CHANGES):
    result = traced(program, records).load(tmp_path)
    return [abs(predicted(result, **change) / steady_step(program, **change) - 1) for change in changes]


@pytest.mark.parametrize(("records", "streams"), [("source", 3), ("events", 3), ("waiter", 2)])
@pytest.mark.parametrize("seed", range(2))
def test_recorded_waits_give_the_step_of_any_change(tmp_path, seed, records, streams):
    assert max(errors(tmp_path, random_program(seed, streams), records)) < 0.005


@pytest.mark.parametrize("records", [None, "waiter"])
def test_inferred_waits_mostly_do(tmp_path, records):
    found = [error for seed in range(3) for error in errors(tmp_path, random_program(seed), records)]
    assert median(found) < 0.01 and max(found) < 0.25


@pytest.mark.parametrize(
    ("records", "streams", "is_inferred"),
    [(None, 2, True), ("waiter", 3, True), ("waiter", 2, False), ("source", 3, False)],
)
def test_inferred_waits_are_named(tmp_path, records, streams, is_inferred):
    result = traced(random_program(0, streams), records).load(tmp_path)
    assert ("inferred_dependencies" in codes(result.whatif())) == is_inferred
    assert "inferred_dependencies" not in codes(result)


def test_the_host_runs_ahead_across_steps(tmp_path):
    result = traced([("host", "prepare", 3000), ("launch", "encode", MAIN, 5000)]).load(tmp_path)
    assert predicted(result, host={"prepare": 0}) == pytest.approx(5000, rel=0.002)
    assert predicted(result, host={"prepare": 2}) == pytest.approx(6000, rel=0.002)
    assert predicted(result, gpu={"encode": 0.1}) == pytest.approx(3000, rel=0.002)


def test_a_sync_makes_host_and_gpu_take_turns(tmp_path):
    program = [("host", "prepare", 3000), ("launch", "encode", MAIN, 5000), ("sync_device",)]
    assert predicted(traced(program).load(tmp_path), host={"prepare": 0.5}) == pytest.approx(6500, rel=0.003)


@pytest.mark.parametrize("records", [None, "source"])
def test_communication_that_backward_hid_is_exposed_when_backward_gets_faster(tmp_path, records):
    bucket = [
        *[("launch", "encode", MAIN, 1000)] * 4,
        ("wait_stream", SIDE, MAIN),
        ("launch", "reduce", SIDE, 3000),
        ("record", 1, SIDE),
    ]
    program = [
        *bucket * 3,
        *[("launch", "encode", MAIN, 1000)] * 4,
        ("wait_event", MAIN, 1),
        ("launch", "update", MAIN, 500),
    ]
    # The first bucket's gradients, three all-reduces in a row, and the update.
    assert predicted(traced(program, records).load(tmp_path), gpu={"encode": 0.25}) == pytest.approx(10_500, rel=0.005)


def test_a_wait_for_the_step_before_holds_the_host_one_step_ahead(tmp_path):
    program = [
        ("host", "prepare", 3000),
        ("launch", "encode", MAIN, 2000),
        ("sync_event", 1),
        ("record", 1, MAIN),
        ("launch", "reduce", MAIN, 4000),
        ("host", "log", 1000),
    ]
    changes = [{"host": {"prepare": 3}}, {"host": {"log": 0}}, {"gpu": {"reduce": 0.1}}, {"gpu": {"encode": 3}}]
    result = traced(program, "source", steps=6).load(tmp_path, steps="2-")
    for change in changes:
        assert predicted(result, **change) == pytest.approx(steady_step(program, **change), rel=0.005)


def test_a_full_launch_queue_hides_only_its_own_length_of_a_pause(tmp_path):
    program = [("host", "prepare", 30_000), *[("launch", "encode", MAIN, 20)] * 3000]
    result = traced(program, steps=2).load(tmp_path)
    # The 1,024 queued kernels, with their gaps, run on into the pause.
    assert predicted(result, host={"prepare": 2}) == pytest.approx(3000 * 21 + 60_000 - 1024 * 21, rel=0.01)
    # The time that launch calls were blocked is no work of the host's, so the step is that of one never blocked.
    unblocked = traced([program[0], *[("launch", "encode", MAIN, 2)] * 3000], steps=2, kinetoscope={"format": 1})
    expected = unblocked.load(tmp_path, "unblocked.json").summary["estimated_step_us"]
    assert predicted(result, gpu={"encode": 0.1}) == pytest.approx(expected, rel=0.01)


def test_a_queue_that_fills_sooner_hides_less(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.replay.machine.QUEUE_DEPTH", 300)
    program = [("host", "prepare", 30_000), *[("launch", "encode", MAIN, 40)] * 1200]
    assert max(errors(tmp_path, program, None, [{"host": {"prepare": 0.5}}, {"gpu": {"encode": 2}}])) < 0.01


def test_a_queue_that_is_always_full_is_no_slow_host(tmp_path):
    program = [("launch", "encode", MAIN, 40)] * 2000
    result = traced(program, steps=8).load(tmp_path)
    assert predicted(result, gpu={"encode": 0.25}) == pytest.approx(2000 * 11, rel=0.01)


@pytest.mark.parametrize("records", [None, "waiter", "source"])
def test_a_wait_for_the_step_before_counts_even_if_it_did_not_block(tmp_path, records):
    program = [
        ("host", "prepare", 12_000),
        ("sync_event", 1),
        ("host", "log", 2000),
        ("launch", "encode", MAIN, 8000),
        ("record", 1, MAIN),
    ]
    result = traced(program, records, steps=5).load(tmp_path, steps="1-")
    assert predicted(result, host={"prepare": 0.25}) == pytest.approx(10_000, rel=0.005)


def test_a_gpu_clock_that_is_a_little_late_does_not_hide_a_sync(tmp_path):
    program = [("launch", "reduce", SIDE, 100), ("launch", "encode", MAIN, 8000), ("sync_stream", MAIN)]
    trace = traced([("host", "prepare", 2000), *program])
    for event in trace.events:
        event["ts"] += 30 * (event["cat"] == "kernel")
    assert predicted(trace.load(tmp_path), gpu={"encode": 0.25}) == pytest.approx(4000, rel=0.02)


def test_a_launch_from_another_thread_does_not_turn_the_main_threads_wait_into_work(tmp_path):
    trace = traced([("host", "prepare", 2000), *[("launch", "encode", MAIN, 2000)] * 4, ("sync_stream", MAIN)])
    for step in range(3):
        trace.kernel("tick", step * 10_014 + 9505, 100, launch=step * 10_014 + 9500, tid=3, stream=SIDE)
    assert predicted(trace.load(tmp_path), gpu={"encode": 0.25}) == pytest.approx(4000, rel=0.02)


def test_steps_that_do_not_follow_each_other_are_all_replayed(tmp_path):
    machine = Machine()
    for step in range(8):
        loading = [("host", "log", 20_000)] if step == 5 else []
        machine.step([*loading, ("host", "prepare", 2000), ("launch", "encode", MAIN, 8000), ("sync_device",)], step)
    result = machine.trace.load(tmp_path, steps="1,3,5-6")
    assert result.whatif().summary["replayed_step_us"] == pytest.approx(10_000 + 20_000 / 4, rel=0.002)
    assert predicted(result, host={"log": 0}) == pytest.approx(10_000, rel=0.002)


def test_the_main_thread_waits_while_autograd_launches(tmp_path):
    trace = TraceBuilder()
    for step in range(2):
        with trace.inside(f"ProfilerStep#{step}"):
            trace.run("aten::mm", host=1000)
            with trace.inside("backward", tid=AUTOGRAD):
                trace.run("aten::mm", host=4000, tid=AUTOGRAD)
            trace.run("aten::add_", host=1000)
    assert predicted(trace.load(tmp_path), host={"backward": 0.5}) == pytest.approx(4000, rel=0.01)


def test_a_thread_that_waits_while_another_goes_on_does_not_hold_the_step_up(tmp_path):
    trace = TraceBuilder()
    for step in range(2):
        with trace.inside(f"ProfilerStep#{step}"):
            began = trace.now
            trace.range("upload", began, 2, tid=3)
            trace.kernel("upload", began + 3, 9500, launch=began, tid=3, stream=SIDE)
            trace.call("cudaStreamSynchronize", began + 2, 9505, tid=3)
            for _ in range(16):
                trace.run("aten::mm", host=625, gpu=100)
    assert trace.load(tmp_path).whatif(gpu={"range:upload": 0.1}).summary["change"] == 0


@pytest.mark.parametrize(
    ("direction", "size", "blocks"), [("DtoH", 4, True), ("HtoD", 1 << 24, True), ("HtoD", 8, False)]
)
def test_a_pageable_copy_blocks_unless_it_is_a_small_upload(tmp_path, direction, size, blocks):
    trace = TraceBuilder()
    for step in range(3):
        began = trace.now
        trace.range("encode", began, 2)
        trace.kernel("encode", began + 3, 2000, launch=began)
        copy = trace.call("cudaMemcpyAsync", began + 2, 2010 if blocks else 10)
        name = f"Memcpy {direction} (Pageable)"
        trace.kernel(name, began + 2004, 5, cat="gpu_memcpy", correlation=copy, bytes=size)
        trace.now += (2012 if blocks else 12) + 3000
        trace.step(step, began, trace.now - began)
    expected = 3000 + 1000 if blocks else 3000
    assert predicted(trace.load(tmp_path), gpu={"encode": 0.5}) == pytest.approx(expected, rel=0.01)


def test_a_graph_is_one_launch_whose_branches_keep_their_order(tmp_path):
    trace = TraceBuilder()
    for step in range(2):
        began = trace.now
        graph = trace.call("cudaGraphLaunch", began, 10)
        for name, stream, start, dur in (
            ("fork", MAIN, 12, 1000),
            ("branch", SIDE, 1013, 3000),
            ("join", MAIN, 4014, 1000),
        ):
            trace.kernel(name, began + start, dur, stream=stream, correlation=graph)
        trace.call("cudaDeviceSynchronize", began + 11, 5005)
        trace.now += 5020
        trace.step(step, began, 5020)
    after = trace.load(tmp_path).whatif(gpu={"kernel:branch": 0.5})
    assert after.summary["predicted_step_us"] == pytest.approx(3520, rel=0.01)
    assert "inferred_dependencies" in codes(after)


def test_a_branch_that_held_nothing_up_still_joins_its_graph(tmp_path):
    trace = TraceBuilder()
    for step in range(2):
        began = step * 7100
        graph = trace.call("cudaGraphLaunch", began, 10)
        nodes = (
            ("fork", MAIN, 12, 1000),
            ("left", MAIN, 1013, 5000),
            ("right", SIDE, 1013, 3000),
            ("join", MAIN, 6014, 1000),
        )
        for name, stream, start, dur in nodes:
            trace.kernel(name, began + start, dur, stream=stream, correlation=graph)
        trace.call("cudaDeviceSynchronize", began + 11, 7005)
        trace.step(step, began, 7100)
    after = trace.load(tmp_path).whatif(gpu={"kernel:left": 0.2})
    assert after.summary["predicted_step_us"] == pytest.approx(5100, rel=0.01)


def test_a_wait_that_nothing_explains_stays_and_is_named(tmp_path):
    trace = TraceBuilder()
    trace.kernel("first", 3, 1000, launch=0)
    trace.kernel("second", 5003, 1000, launch=2)
    after = trace.load(tmp_path).whatif(gpu={"all": 0})
    assert after.summary["predicted_step_us"] == pytest.approx(4000, rel=0.01)
    assert "waits for nothing that the trace shows" in after._repr_markdown_()


def test_a_trace_without_steps_is_not_taken_for_a_loop(tmp_path):
    machine = Machine()
    machine.step([("host", "prepare", 3000), ("launch", "encode", MAIN, 5000)])
    assert predicted(machine.trace.load(tmp_path), host={"prepare": 0.5}) == pytest.approx(6500, rel=0.003)


def test_a_long_trace_is_replayed_on_a_few_steps_that_stand_for_all(tmp_path):
    program = [("host", "prepare", 3000), *[("launch", "encode", MAIN, 10)] * 500, ("sync_device",)]
    result = traced(program, steps=20).load(tmp_path)
    assert predicted(result, gpu={"encode": 2}) == pytest.approx(steady_step(program, gpu={"encode": 2}), rel=0.002)
    assert result.table("path_timeline")["start_us"].min() > result.summary["step_us"]
    assert "which stand for all" in result._repr_markdown_()


def test_a_rare_slow_step_is_not_sampled_away(tmp_path):
    machine = Machine()
    program = [*[("launch", "encode", MAIN, 10)] * 500, ("sync_device",)]
    for step in range(20):
        machine.step([*program, *([("host", "log", 20_000)] if step == 1 else [])], step)
    summary = machine.trace.load(tmp_path).whatif(host={"range:log": 0}).summary
    assert summary["baseline_step_us"] - summary["predicted_step_us"] == pytest.approx(20_000 / 20, rel=0.01)


def test_nor_is_rare_work_that_the_gpu_hides(tmp_path):
    machine = Machine()
    for step in range(20):
        logging = [("host", "log", 2000)] if step == 1 else []
        machine.step([*[("launch", "encode", MAIN, 20)] * 500, *logging, ("sync_device",)], step)
    summary = machine.trace.load(tmp_path).whatif(host={"range:log": 10}).summary
    # The host takes 2 ms to launch what runs for 10.5, so 8.5 of the 20 ms stay hidden.
    assert summary["predicted_step_us"] - summary["baseline_step_us"] == pytest.approx((20_000 - 8500) / 20, rel=0.06)
