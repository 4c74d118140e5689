"""Other batches, judged by throughput, and how sure a prediction is."""

import pytest
from pytest import approx

import analyze
from tests.actions.net import FP32, Op, actions_in, gemm_us, gpu_after, net, plan, product
from tests.builders import SAMPLES
from tests.memory.job import MIB, Job

UP = product(8192, 1024, 4096, 4000, FP32)


def test_a_kernel_keeps_its_fixed_cost_and_the_update_its_time(tmp_path):
    assert gpu_after(net(Op("aten::tanh", [[64, 64]], 12)), tmp_path, "batch_factor=4") == approx(2 + 4 * 10)


def test_a_product_of_few_rows_reads_its_weight_once(tmp_path):
    before = gemm_us(8, 8192, 8192)
    after = gpu_after(net(product(8, 8192, 8192, before)), tmp_path, "batch_factor=4")
    assert after == approx(gemm_us(32, 8192, 8192), rel=0.002) and after < 1.05 * before


def accumulating(passes, **settings):
    """Each pass takes the host 8 ms, and the GPU next to nothing. Its lengths vary, which rules out a graph."""
    lengths = iter(range(16, 1000, 8))

    def layers(loop):
        rows = [4, next(lengths)]
        loop.launch("aten::embedding", "indexSelect", 3, 40, dims=[[5000, 64], rows], seq=next(lengths))
        for _ in range(198):
            loop.launch("aten::linear", "gemm_bf16", 3, 40, dims=[[*rows, 64], [64, 64]])

    return net(layers, product(8, 64, 64, 3, backward=1), passes=passes, **settings)


def test_accumulation_is_traded_for_a_larger_batch(tmp_path):
    trace = accumulating(4, frameworks=["trainer"])
    row = next(row for row in plan(trace, tmp_path) if row["action"] == "micro_batch_factor=2")
    assert "per_device_train_batch_size=8, gradient_accumulation_steps=2" in row["fix"]
    assert row["fix"].startswith("If memory allows") and row["batch_factor"] == 1
    after = trace.load(tmp_path).whatif(apply="micro_batch_factor=4").summary
    assert after["change"] == approx(-3 / 4, abs=0.02)
    assert after["predicted_samples_per_s"] == approx(16 / after["predicted_step_us"] * 1e6)


def test_no_more_passes_can_be_merged_than_there_are(tmp_path):
    after = accumulating(2).load(tmp_path).whatif(apply="micro_batch_factor=4")
    assert "only 2 passes to merge" in after.warnings[0]["message"]


def test_a_larger_batch_is_judged_by_throughput(tmp_path):
    result = accumulating(1).load(tmp_path)
    row = result.table("plan").row(0, named=True)
    assert (row["action"], row["batch_factor"]) == ("batch_factor=2", 2)
    assert row["step_us"] == approx(result.summary["estimated_step_us"], rel=0.02)
    assert row["speedup"] == approx(2, rel=0.02) and "learning rate" in row["risk"]
    assert "Double the batch size from 4" in row["fix"] and "shapes change" in row["obstacles"]


@pytest.mark.parametrize("name", ["train", "decoder_eager", "moe_loop"])
def test_each_row_of_a_plan_is_what_whatif_gives_for_it(name):
    result, fixes, actions = analyze.load(SAMPLES / f"{name}.pt.trace.json.gz"), [], []
    assert result.table("plan").height
    for row in result.table("plan").rows(named=True):
        (actions if row["action"] else fixes).append(row["action"] or row["code"])
        after = result.whatif(fix=fixes, apply=actions).summary
        assert [after[f"predicted_{key}_us"] for key in ("low", "step", "high")] == approx(
            [row["step_low_us"], row["step_us"], row["step_high_us"]]
        )
        assert (row["limit_step_us"] or 0) <= row["step_us"]


def width_of(summary):
    return summary["predicted_high_us"] / summary["predicted_low_us"]


def test_a_range_is_wide_where_the_host_is_the_limit_or_the_action_is_unsure(tmp_path):
    def after(trace, **wishes):
        return trace.load(tmp_path).whatif(**wishes).summary

    exact = after(net(UP), gpu={"all": 0.5})
    assert width_of(exact) == approx(1.025**2, rel=0.01)  # the drift between two runs
    assert 1.25 < width_of(after(net(UP), apply="tf32")) < 1.45  # its GEMM, by 1.18 each way
    assert width_of(after(accumulating(1), gpu={"all": 0.5})) == approx(1.3**2, rel=0.02)


def test_an_upper_bound_may_gain_nothing(tmp_path):
    slow = Op("aten::sort", [[1024, 1024]], 9000, "radixSort")
    after = net(product(8192, 1024, 4096, 300), slow).load(tmp_path).whatif(fix="slow_op").summary
    assert after["predicted_step_us"] < 500 and after["predicted_high_us"] >= after["baseline_step_us"]


def test_the_last_row_has_the_limit_of_the_job_as_it_then_is(tmp_path):
    """The product at 70% of the bf16 peak, two casts at 80% of the bandwidth, and the update, which has no shapes."""
    rows = plan(net(product(8192, 8192, 8192, 60_000, FP32)), tmp_path)
    limit = 2 * 8192**3 / (0.7 * 312e6) + 2 * 6 * 8192**2 / (0.8 * 1555e3) + 100
    assert actions_in(rows) == ["autocast"]
    assert rows[-1]["limit_step_us"] == approx(min(limit, rows[-1]["step_us"]), rel=0.03)


def test_compiling_lowers_the_peak_but_is_not_counted_on_for_a_fit(tmp_path):
    result = Job().train_on(32, 32).load(tmp_path)
    plain, compiled = result.whatif().summary, result.whatif(apply="compile").summary
    assert plain["predicted_peak_bytes"] == (288 + 45 * 32) * MIB > compiled["predicted_peak_bytes"]
    assert compiled["largest_batch_factor"] == plain["largest_batch_factor"]


def test_another_makers_gpu_gets_a_peak_and_no_step(tmp_path):
    after = Job().train_on(32, 32).load(tmp_path).whatif(device="MI300X").summary
    assert after["predicted_step_us"] is None and "AMD has other kernels than NVIDIA" in after["verdict"]
    assert (after["predicted_peak_bytes"], after["fits"]) == ((288 + 45 * 32) * MIB, True)


@pytest.mark.parametrize(("gpu", "left"), [(88.3, 1555 / 2039), (8630, 1)], ids=["at the bandwidth", "far from it"])
def test_only_a_kernels_traffic_gains_from_more_bandwidth(tmp_path, gpu, left):
    """It moves 134 MB, which take 86.3 µs. The A100 with 80 GB differs in its bandwidth alone."""
    after = net(Op("aten::tanh", [[8192, 4096]], gpu)).load(tmp_path).whatif(device="A100 80GB").summary
    of_update = 2 + 98 * ((0.6 * 1555 / 2039) ** 2 + 0.8**2) ** 0.5
    assert after["predicted_gpu_us"] - of_update == approx(2 + (gpu - 2) * left, rel=0.003)


def test_a_larger_batch_does_not_hide_a_fault_of_fixed_cost(tmp_path):
    """Doubling the batch would spread the allocator's time and the launches alike, and so gain more at first."""

    def empty_cache(loop):
        loop.during("cudaFree", 2500, "cuda_runtime")

    rows = plan(accumulating(1, before=empty_cache), tmp_path)
    assert [row["code"] for row in rows] == ["allocator", "launch_bound"]


def test_a_job_that_is_nearly_full_has_no_room_for_a_graphs_pool(tmp_path):
    """The peak is 1,728 MiB."""
    fits = [
        Job(limit).train_on(32, 32).load(tmp_path).whatif(apply="cuda_graphs").summary["fits"] for limit in (4000, 2000)
    ]
    assert fits == [True, False]
