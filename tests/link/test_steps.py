"""Which steps a trace has, and how long they are."""

import pytest

import analyze
from tests.builders import A100, AUTOGRAD, TraceBuilder, by, codes

GEMM = [[1000, 1000], [1000, 1000]]  # 2 GFLOP
ADAM = "Optimizer.step#Adam.step"


def run_step(trace, start, number, phases=("forward", "backward", "optimizer"), gpu=2000, update=ADAM):
    """Each phase takes 3,000 on the host. Forward and backward are one GEMM each."""
    trace.now = start
    if "forward" in phases:
        trace.run("aten::mm", "gemm_bf16", gpu=gpu, host=3000, dims=GEMM, seq=number)
    if "backward" in phases:
        trace.node("MmBackward0", trace.now, 3000, seq=number)
        trace.now += 1
        trace.run("aten::mm", "gemm_bf16", gpu=gpu, host=2998, dims=GEMM, tid=AUTOGRAD)
        trace.now += 1
    if "optimizer" in phases:
        with trace.inside(update):
            trace.run("aten::_fused_adam_", "FusedAdamMathFunctor", gpu=gpu // 4, host=2998)


def marked(*steps, length=10_000, **header):
    """A marker for each list of phases."""
    trace = TraceBuilder(**header)
    for number, phases in enumerate(steps):
        trace.step(number, number * length, length if phases else 50)
        run_step(trace, number * length, number, phases)
    return trace


WHOLE = ("forward", "backward", "optimizer")


def step_figures(result):
    return result.summary["steps"], pytest.approx(result.summary["step_us"], abs=1)


@pytest.mark.parametrize(("last", "flaw"), [((), "empty"), (WHOLE[:1], "cut short"), (WHOLE[:2], "cut short")])
def test_a_last_marker_that_is_not_whole_is_no_step(tmp_path, last, flaw):
    result = marked(WHOLE, WHOLE, WHOLE, last).load(tmp_path)
    assert step_figures(result) == (3, 10_000)
    assert codes(result) == ["partial_step"]
    assert f"Step 3 is {flaw}" in result.warnings[0]["message"]
    assert result.summary["kernels"] == 9 + len(last)
    assert result.summary["mfu"] == pytest.approx(4e9 / (0.01 * 312e12))


@pytest.mark.parametrize(("last_update", "steps"), [(["mul", "add"] * 2, 2), (["sqrt"] * 4, 3)])
def test_a_shorter_last_update_is_cut_only_if_it_is_how_the_others_begin(tmp_path, last_update, steps):
    trace = TraceBuilder()
    for number, update in enumerate([["mul", "add"] * 5, ["mul", "add"] * 5, last_update]):
        with trace.inside(f"ProfilerStep#{number}"):
            run_step(trace, trace.now, number, WHOLE[:2])
            with trace.inside(ADAM):
                for name in update:
                    trace.run(f"aten::{name}_", name)
    assert trace.load(tmp_path).summary["steps"] == steps


def test_steps_that_only_accumulate_gradients_are_whole(tmp_path):
    result = marked(WHOLE[:2], WHOLE, WHOLE[:2]).load(tmp_path)
    assert step_figures(result) == (3, 10_000)
    assert codes(result) == []


def test_an_empty_marker_does_not_hide_a_regression(tmp_path, run_analyze):
    base = marked(WHOLE, WHOLE, WHOLE).write(tmp_path / "base.json")
    new = marked(WHOLE, WHOLE, WHOLE, (), length=12_200).write(tmp_path / "new.json")
    assert run_analyze("diff", base, new, "--fail-above", "3%").returncode == 1


def gpu_bound(first_kernel_at):
    """Five steps that the host launches in 1,000 each, and whose one kernel takes 10,000."""
    trace = TraceBuilder()
    for number in range(5):
        trace.step(number, number * 1000, 1000)
        trace.op("aten::mm", number * 1000 + 1, 20, dims=[[10_000, 10_000], [10_000, 7800]])  # 5,000 at the peak
        trace.kernel("gemm_bf16", first_kernel_at + number * 10_000, 10_000, launch=number * 1000 + 5)
    return trace


@pytest.mark.parametrize("is_visible", [True, False])
def test_a_backlog_is_not_in_the_first_step(tmp_path, is_visible):
    trace = gpu_bound(first_kernel_at=7000)
    if is_visible:
        trace.kernel("gemm_bf16", -3000, 10_000, correlation=0)
    result = trace.load(tmp_path)
    assert result.table("steps").drop_nulls("step")["wall_us"].to_list() == [10_000] * 5
    assert (result.summary["mfu"], result.summary["bound"]) == (pytest.approx(0.5), "compute")
    assert result.summary["gpu_time_us"] == (60_000 if is_visible else 50_000)
    assert "warmup" not in result.table("findings")["code"]


def test_the_terminal_leaves_the_backlog_out_of_its_figures_per_step(tmp_path, run_analyze):
    trace = gpu_bound(first_kernel_at=7000)
    trace.kernel("gemm_bf16", -3000, 10_000, correlation=0)
    path = trace.write(tmp_path / "trace.json")
    assert "10.0 ms of the trace lies outside its steps" in run_analyze(path).stdout
    for table in ("kernels", "flame"):
        assert "10.0 ms" in run_analyze(path, "--table", table).stdout.splitlines()[-1]
    assert "60.0 ms" in run_analyze(path, "--table", "kernels", "--totals").stdout


def test_a_cut_step_still_shows_that_the_gpu_hides_the_loading(tmp_path):
    trace = TraceBuilder()
    trace.step(0, 0, 14_000)
    run_step(trace, 5000, 0, gpu=8000)  # the GPU works from 5,004 to 23,004
    trace.step(1, 14_000, 8000)
    run_step(trace, 19_000, 1, ["forward"], gpu=8000)
    assert step_figures(trace.load(tmp_path)) == (1, 18_000)


def test_a_first_step_that_is_slow_on_the_host_stays_slow(tmp_path):
    trace = TraceBuilder()
    for number, (start, length) in enumerate([(0, 30_000), (30_000, 10_000), (40_000, 10_000)]):
        trace.step(number, start, length)
        run_step(trace, start + length - 10_000, number)
    assert list(by(trace.load(tmp_path), "steps", "step", "wall_us").values()) == [30_000, 10_000, 10_000]


def unmarked(count=4, **options):
    trace = TraceBuilder()
    for number in range(count):
        run_step(trace, number * 10_000, number, **options)
    return trace


def test_without_markers_the_updates_mark_the_steps_and_the_report_says_so(tmp_path):
    result = unmarked().load(tmp_path)
    assert step_figures(result) == (4, 10_000)
    assert result.summary["step_source"] == "inferred"
    assert "4 inferred steps" in result._repr_markdown_()
    assert by(result, "steps", "step", "model_flops") == dict.fromkeys(range(4), 4e9)


def test_without_ops_the_update_kernels_mark_the_steps(tmp_path):
    trace = unmarked()
    trace.events = [event for event in trace.events if event["cat"] in ("kernel", "cuda_runtime")]
    assert step_figures(trace.load(tmp_path)) == (4, 10_000)


def test_the_last_inferred_step_waits_for_the_gpu_as_long_as_it_really_did(tmp_path):
    trace = TraceBuilder()
    for number, host in enumerate([1000, 1000, 6000]):  # the GPU takes 10,000 however slow the host is
        start = number * 10_000
        trace.kernel("gemm_bf16", start + 5, 9000, launch=start)
        trace.kernel("FusedAdamMathFunctor", start + 9005, 990, launch=start + host)
        trace.call("cudaDeviceSynchronize", start + host + 5, 10_000 - host - 5)
    assert step_figures(trace.load(tmp_path)) == (3, 10_000)


def test_an_update_for_each_parameter_group_is_one_step(tmp_path):
    trace = TraceBuilder()
    for number in range(3):
        run_step(trace, number * 15_000, number)
        run_step(trace, trace.now, number, ["optimizer"])
    assert step_figures(trace.load(tmp_path)) == (3, 15_000)


def test_two_optimizers_that_take_turns_share_a_step(tmp_path):
    trace = TraceBuilder()
    for turn in range(6):
        run_step(trace, turn * 10_000, turn, update=[ADAM, "Optimizer.step#SGD.step"][turn % 2])
    assert step_figures(trace.load(tmp_path)) == (3, 20_000)


def test_a_recording_that_begins_and_ends_inside_an_iteration(tmp_path):
    trace = TraceBuilder()
    run_step(trace, 3000, 0, WHOLE[1:])
    for number in (1, 2):
        run_step(trace, number * 10_000, number)
    run_step(trace, 30_000, 3, WHOLE[:2])
    result = trace.load(tmp_path)
    assert step_figures(result) == (2, 10_000)
    assert codes(result) == ["partial_step"]


def test_an_evaluation_after_the_last_update_is_in_no_step(tmp_path):
    trace = unmarked(3)
    for number in range(4):
        trace.op("aten::linear", number * 10_000 - 1, 3002)
    trace.now = 30_000
    trace.run("aten::mm", "gemm_bf16", host=3000, dims=GEMM)
    result = trace.load(tmp_path)
    assert step_figures(result) == (3, 10_000)
    assert result.summary["model_flops"] == 3 * 4e9


def test_one_update_is_no_repeat(tmp_path):
    summary = unmarked(1).load(tmp_path).summary
    assert (summary["steps"], summary["step_source"]) == (1, None)


def requests():
    trace = TraceBuilder()
    for number in range(3):
        trace.range(f"request {number}", number * 5000, 4000)
        run_step(trace, number * 5000, number, ["forward"])
    return trace


def test_a_pattern_names_the_users_own_range(tmp_path, run_analyze):
    path = requests().write(tmp_path / "trace.json")
    assert analyze.load(path).summary["steps"] == 1
    assert step_figures(analyze.load(path, step_pattern=r"^request \d")) == (3, 5000)
    assert "3 steps" in run_analyze(path, "--step-pattern", "request").stdout


def test_a_pattern_that_matches_nothing_is_a_warning_and_a_bad_one_an_error(tmp_path, run_analyze):
    result = unmarked().load(tmp_path, step_pattern="nothing")
    assert (result.summary["steps"], codes(result)) == (4, ["no_step_match"])
    refused = run_analyze(tmp_path / "trace.json", "--step-pattern", "(")
    assert refused.returncode == 2
    assert "--step-pattern" in refused.stderr


def test_a_stray_copy_to_another_gpu_counts_in_the_totals_alone(tmp_path):
    trace = gpu_bound(first_kernel_at=10)
    trace.header["deviceProperties"].append(A100 | {"id": 1})
    trace.kernel("Memcpy HtoD (Pinned -> Device)", 520, 1, launch=500, device=1, cat="gpu_memcpy", bytes=4)
    result = trace.load(tmp_path)
    assert (result.summary["mfu"], result.summary["bound"]) == (pytest.approx(0.5, abs=0.001), "compute")
    assert (result.summary["gpu_time_us"], codes(result)) == (50_001, ["stray_device"])


@pytest.mark.parametrize("ids_collide", [True, False])
def test_ranks_merged_into_one_file_share_their_steps(tmp_path, ids_collide):
    merged, other = marked(WHOLE, WHOLE, WHOLE), marked(WHOLE, WHOLE, WHOLE)
    merged.header["deviceProperties"].append(A100 | {"id": 1})
    for event in other.events:
        event["pid"] += 1
        event["ts"] += 1
        if "device" in event["args"]:
            event["args"]["device"] = 1
        if "correlation" in event["args"] and not ids_collide:
            event["args"]["correlation"] += 1000
    merged.events += other.events
    result = merged.load(tmp_path)
    assert step_figures(result) == (3, 10_000)
    assert result.summary["model_flops"] == 2 * 3 * 4e9
    assert result.summary["mfu"] == pytest.approx(4e9 / (0.01 * 312e12), rel=0.001)
    assert "several_processes" in codes(result)


def test_a_trace_whose_device_work_we_cannot_read_is_refused(tmp_path):
    trace = TraceBuilder(device=None)
    for number in range(10):
        trace.op("aten::mm", number * 100, 10)
        del trace.event("", "aclnnMatmul", number * 100 + 5, 98, pid=7)["cat"]
    with pytest.raises(analyze.AnalyzeError, match=r"trace\.json.*NPU.*perfetto"):
        trace.load(tmp_path)


def test_what_capture_does_to_start_and_stop_is_in_no_figure(tmp_path):
    trace = marked(WHOLE, WHOLE, kinetoscope={"format": 1})
    trace.event("python_function", "train.py(1): main", -5000, 33_000)
    trace.event("python_function", "capture/window.py(90): start", -5000, 4990)
    trace.event("python_function", "capture/window.py(120): stop", 20_010, 7990)
    trace.call("cudaDeviceSynchronize", 20_020, 7000)
    result = trace.load(tmp_path)
    assert not any("window.py" in str(row) for row in result.table("flame").rows())
    assert result.summary["host_blocked_us"] == 0
