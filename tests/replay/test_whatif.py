"""What `whatif` selects, and what it says. Times are microseconds."""

import json
import math
from itertools import count

import pytest

import analyze
from analyze.run import cache
from tests.builders import AUTOGRAD, EPOCH, MAIN, TraceBuilder, codes
from tests.replay.machine import steady_step, traced

BIG = [[4096, 4096], [4096, 6400]]
FLOPS = 2 * 4096 * 4096 * 6400
A100_BF16, A100_FP32, A100_GBPS = 312e6, 19.5e6, 1555  # FLOPs in a microsecond; as in NVIDIA's data sheets
H100_BF16, H100_GBPS = 989.4e6, 3350


def model(host, gpu):
    """Each op takes twice as long as the one before, so that any choice of them has a sum of its own."""
    trace = TraceBuilder(kinetoscope={"format": 1, "tokens_per_step": 1000})
    times = ({"host": host * 2**power or 10, "gpu": gpu * 2**power or 1} for power in range(4))
    with trace.inside("step[FORWARD]"), trace.inside("module/layer/layers.0"):
        with trace.inside("module/mlp/layers.0.mlp"), trace.inside("aten::linear", cat="cpu_op"):
            trace.run("aten::mm", "gemm_bf16", dims=BIG, seq=1, **next(times))
        trace.run("aten::silu", "void silu_kernel<float>(int)", **next(times))
    with trace.inside("loss"):
        trace.run("aten::sum", "reduce_kernel", **next(times))
    last = next(times)
    trace.node("MmBackward0", trace.now, last["host"] + 2, seq=1)
    trace.now += 1
    trace.run("aten::mm", "gemm_bf16", dims=BIG, tid=AUTOGRAD, **last)
    return trace


def saving(result):
    return result.summary["baseline_step_us"] - result.summary["predicted_step_us"]


@pytest.mark.parametrize(
    ("what", "selected"),
    [
        ("all", 15),
        ("class:gemm", 1 + 8),
        ("class:e*", 2),
        ("module:layers.0", 1 + 2 + 8),
        ("module:layers.*.mlp", 1 + 8),
        ("module:layers.N.mlp", 1 + 8),
        ("range:loss", 4),
        ("range:step[FORWARD]", 1 + 2 + 8),
        ("range:step[FOR*", 1 + 2 + 8),
        ("op:aten::linear", 1),
        ("op:aten::s[iu]*", 2 + 4),
        ("kernel:*silu*", 2),
        ("kernel:void silu_kernel<float>(int)", 2),
    ],
)
def test_gpu_selectors(tmp_path, what, selected):
    after = model(host=0, gpu=1000).load(tmp_path).whatif(gpu={what: 0.5})
    assert saving(after) == pytest.approx(selected * 500, abs=1)
    assert after.table("changes")["touched_gpu_us"][0] == pytest.approx(selected * 1000, abs=1)


@pytest.mark.parametrize(
    ("what", "selected"),
    [("all", 15), ("module:layers.0.mlp", 1 + 8), ("range:loss", 4), ("op:aten::mm", 1 + 8), ("class:reduction", 2)],
)
def test_host_selectors(tmp_path, what, selected):
    """A class has the time that leads up to its launch, which here is that of the op before."""
    result = model(host=50, gpu=0).load(tmp_path)
    unprofiled_share = result.summary["estimated_step_us"] / result.summary["step_us"]
    assert saving(result.whatif(host={what: 0})) == pytest.approx(selected * 50 * unprofiled_share, abs=8)


def test_changes_multiply_where_they_meet(tmp_path):
    after = model(host=0, gpu=1000).load(tmp_path).whatif(gpu={"class:gemm": 0.5, "op:aten::linear": 3})
    assert saving(after) == pytest.approx(8 * 500 - 500, abs=1)
    assert after.table("changes")["saving_unprofiled_us"].to_list() == pytest.approx([4500, -2000], abs=1)


def test_changes_of_the_host_multiply_too(tmp_path):
    result = traced([("host", "prepare", 8000), ("launch", "encode", 7, 10)]).load(tmp_path)
    after = result.whatif(host={"all": 0.5, "range:prepare": 0.5})
    assert after.summary["predicted_step_us"] == pytest.approx(2000, rel=0.01)


def test_kernels_that_are_no_longer_launched_take_their_gaps_with_them(tmp_path):
    trace, kernel_us, gap_us = TraceBuilder(), 20, 2
    starts = count(10, kernel_us + gap_us)

    def launch(**how):
        trace.op("aten::relu", trace.now, 2, **how)
        trace.kernel("relu", next(starts), kernel_us, launch=trace.now + 0.5, tid=how.get("tid", MAIN))
        trace.now += 2

    for step in range(3):
        with trace.inside(f"ProfilerStep#{step}"):
            for layer in range(40):
                launch(seq=100 * step + layer)
            trace.node("CheckpointFunctionBackward", trace.now, 162, seq=100 * step)
            trace.now += 1
            for layer in range(40):  # the forward ops again
                launch(tid=AUTOGRAD, seq=100 * step + 50 + layer)
            for _ in range(40):
                launch(tid=AUTOGRAD)
            trace.now += 1
    after = trace.load(tmp_path).whatif(fix="recompute").summary
    assert after["baseline_step_us"] == pytest.approx(3 * 40 * (kernel_us + gap_us), rel=0.01)
    assert after["predicted_step_us"] == pytest.approx(2 * 40 * (kernel_us + gap_us), rel=0.01)


def test_without_its_sync_the_host_prepares_the_next_step_while_the_gpu_works(tmp_path):
    program = [("host", "prepare", 3000), ("launch", "encode", 7, 5000)]
    trace = traced([*program, ("sync_stream", 7)])
    for call in [event for event in trace.events if event["name"] == "cudaStreamSynchronize"]:
        trace.op("aten::item", call["ts"] - EPOCH, call["dur"])
    after = trace.load(tmp_path).whatif(fix="sync").summary
    assert after["baseline_step_us"] == pytest.approx(8000, rel=0.01)
    assert after["predicted_step_us"] == pytest.approx(steady_step(program), rel=0.01)


def test_mfu_throughput_and_the_next_limit(tmp_path):
    summary = model(host=0, gpu=1000).load(tmp_path).whatif(gpu={"class:gemm": 0.2}).summary
    for when, step in (("baseline", 15_000), ("predicted", 6000 + 1800)):
        assert summary[f"{when}_mfu"] == pytest.approx(2 * FLOPS / A100_BF16 / step, rel=0.002)
        assert summary[f"{when}_tokens_per_s"] == pytest.approx(1000 / step * 1e6, rel=0.002)
    assert "gemm 60%" in summary["baseline_limit"] and "reduction 51%" in summary["predicted_limit"]


def test_a_factor_that_asks_for_more_than_the_peak_is_warned_of(tmp_path):
    result = model(host=0, gpu=1000).load(tmp_path)
    assert codes(result.whatif(gpu={"all": 0.05})) == ["beyond_peak"] and codes(result.whatif(gpu={"all": 0.5})) == []


def test_after_autocast_mfu_is_of_the_higher_peak(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::mm", "ampere_sgemm", gpu=12_000, dims=BIG, dtype="float")
    summary = trace.load(tmp_path).whatif(fix="no_tensor_cores").summary
    assert summary["baseline_mfu"] == pytest.approx(FLOPS / A100_FP32 / 12_000, rel=0.01)
    assert summary["predicted_mfu"] == pytest.approx(FLOPS / A100_BF16 / summary["predicted_step_us"], rel=0.001)


def test_another_gpu_scales_each_kernel_by_the_peak_that_limits_it(tmp_path):
    trace = model(host=0, gpu=1000)
    trace.run("record_param_comms", "ncclDevKernel_AllReduce", gpu=5000)
    result = trace.load(tmp_path)
    summary = result.whatif(device="h100").summary
    # Without shapes, the reductions are taken to use 60% of the bandwidth. The rest goes with the cores: an A100 has
    # 108 multiprocessors at 1.41 GHz, and an H100 132 at 1.98.
    of_reductions = math.hypot(0.6 * A100_GBPS / H100_GBPS, 0.8 * 108 * 1.41 / (132 * 1.98))
    step = 9000 * A100_BF16 / H100_BF16 + 6000 * of_reductions + 5000
    assert summary["predicted_step_us"] == pytest.approx(step, rel=0.002)
    assert summary["predicted_mfu"] == pytest.approx(2 * FLOPS / H100_BF16 / step, rel=0.002)
    assert (summary["estimate"], summary["predicted_device"]) == ("rough", "H100 SXM")
    assert saving(result.whatif(device=result.summary["device"])) == 0


def test_what_the_trace_has_no_use_for_changes_nothing_and_says_so(tmp_path):
    after = model(host=0, gpu=1000).load(tmp_path).whatif(fix="dataloader", gpu={"range:los": 0.5})
    assert saving(after) == 0 and codes(after) == ["no_effect"] * 2
    assert "The closest is 'loss'" in after.warnings[1]["message"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fix": "data_loader"}, "Did you mean 'dataloader'"),
        ({"gpu": {"gemm": 0.5}}, "cannot select 'gemm'"),
        ({"gpu": {"class:": 0.5}}, "cannot select"),
        ({"host": {"all": -1}}, "has the factor -1"),
        ({"host": {"all": float("nan")}}, "has the factor nan"),
        ({"host": {"all": "half"}}, "has the factor 'half'"),
        ({"gpu": "all=0.5"}, "Pass a dict"),
        ({"fix": 3}, "There is no fix '3'"),
        ({"host": {"all": 10**400}}, "has the factor"),
        ({"device": "A100"}, "fits several GPUs"),
        ({"device": "Z9"}, "not in the hardware table"),
    ],
)
def test_bad_wishes(tmp_path, arguments, message):
    with pytest.raises(analyze.AnalyzeError, match=message):
        model(host=0, gpu=1000).load(tmp_path).whatif(**arguments)


def test_another_gpu_needs_the_peaks_of_this_one(tmp_path):
    trace = TraceBuilder(device=None)
    trace.run("aten::mm")
    with pytest.raises(analyze.AnalyzeError, match=r"trace\.json: --device scales from"):
        trace.load(tmp_path).whatif(device="H200")


def test_only_the_result_of_one_trace_can_be_changed(tmp_path):
    with pytest.raises(analyze.AnalyzeError, match="result of load"):
        model(host=0, gpu=1000).load(tmp_path).whatif().whatif()


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_result_answers_after_its_file_is_gone(tmp_path, monkeypatch, is_cached):
    monkeypatch.setattr(cache, "SMALLEST_PLAIN_BYTES", 1)
    path = model(host=0, gpu=1000).write(tmp_path / "trace.json")
    result = [analyze.load(path, cache=is_cached) for _ in range(2)][-1]
    path.unlink()
    assert saving(result.whatif(gpu={"all": 0.5})) == pytest.approx(7500, abs=1)


def test_the_command(tmp_path, run_analyze):
    path = model(host=0, gpu=1000).write(tmp_path / "trace.json")
    done = run_analyze("whatif", path, "--gpu", "class:gemm=0.5", "--gpu", "range:loss=0", "--format", "json")
    report = json.loads(done.stdout)
    assert list(report) == ["schema", "summary", "warnings", "tables"]
    assert report["summary"]["predicted_step_us"] == pytest.approx(4500 + 2000, rel=0.002)
    refused = run_analyze("whatif", path, "--host", "range:loss")
    assert refused.returncode == 2 and "WHAT=FACTOR" in refused.stderr
