"""A known GPU has an MFU, whatever types its work is in."""

import pytest
from pytest import approx

from analyze.costs.hardware import catalogue
from tests.builders import A100, BF16, TraceBuilder, by, codes

V100 = {"id": 0, "name": "Tesla V100-SXM2-32GB", "numSms": 80}
RTX_4090 = {"id": 0, "name": "NVIDIA GeForce RTX 4090", "numSms": 128}
SQUARES, FLOPS, STEP_US = [[1000, 1000]] * 2, 2e9, 10_000


def products(tmp_path, device, *dtypes):
    trace = TraceBuilder(device=device)
    trace.step(1, 0, STEP_US)
    for dtype in dtypes:
        trace.run("aten::mm", dims=SQUARES, dtype=dtype, gpu=4000)
    return trace.load(tmp_path)


@pytest.mark.parametrize(
    ("device", "dtypes", "peaks"),
    [
        (A100, [BF16, "double"], [312, 19.5]),
        (RTX_4090, [BF16, "double"], [165.2, 82.6 / 64]),
        (V100, [BF16], [125]),
        (V100, ["float", "signed char"], [15.7, 125]),
        (A100, ["float", "c10::Float8_e4m3fn"], [19.5, 312]),
        (A100, ["some::NewType"], [312]),
    ],
)
def test_each_type_has_its_own_peak_or_else_that_of_fp16(tmp_path, device, dtypes, peaks):
    result = products(tmp_path, device, *dtypes)
    mfu = sum(FLOPS / peak / 1e6 for peak in peaks) / STEP_US
    assert (result.summary["mfu"], codes(result)) == (approx(mfu, rel=0.001), [])
    budget = by(result, "budget", "activity", "step_share")
    assert budget["ideal model time"] == approx(mfu, rel=0.001)
    assert "work of other steps" not in budget


def test_a_peak_that_stands_in_is_named_and_judges_no_kernel(tmp_path):
    result = products(tmp_path, V100, BF16)
    assert "125 TFLOP/s fp16 for bf16, which has none listed" in result._repr_markdown_()
    assert result.summary["kernel_efficiency"] is None


def test_given_flops_need_no_known_precision(tmp_path):
    trace = TraceBuilder()
    trace.step(1, 0, STEP_US)
    trace.run("mine", "matmul_k")
    result = trace.load(tmp_path, flops_per_step=312e9)
    assert (result.summary["mfu"], result.summary["gemm_share"], codes(result)) == (approx(0.1), 1, [])


def test_every_gpu_has_the_peaks_that_any_can_run():
    assert all({"fp64", "fp32", "fp16"} <= entry.tflops.keys() for entry in catalogue())
