"""Model FLOPs from the user's figures or `capture`'s, where the trace has no shapes."""

import pytest

from tests.builders import AUTOGRAD, TraceBuilder

COUNTED = {"format": 1, "parameters": 1000, "tokens_per_step": 10}


def training(gemm="gemm_bf16", **header):
    """Three steps of 100 µs."""
    trace = TraceBuilder(**header)
    for step in range(3):
        trace.now = 100 * step
        trace.step(step, trace.now, 100)
        trace.run("aten::mm", gemm, seq=step)
        trace.node("MmBackward0", trace.now, 20, seq=step)
        trace.now += 1
        trace.run("aten::mm", gemm, tid=AUTOGRAD)
    return trace


@pytest.mark.parametrize("given", [{"flops_per_step": 6e7}, {"params": 1e4, "tokens_per_step": 1000}])
def test_the_users_figures_are_for_each_step(tmp_path, given):
    summary = training().load(tmp_path, peak_tflops=1, **given).summary
    assert (summary["model_flops"], summary["mfu"]) == (3 * 6e7, pytest.approx(0.6))


def test_a_frozen_parameter_needs_no_gradient_of_its_own(tmp_path):
    summary = training(kinetoscope=COUNTED | {"trainable_parameters": 100}).load(tmp_path).summary
    assert summary["model_flops"] == 3 * 10 * (6 * 100 + 4 * 900)


def test_with_experts_the_count_of_all_parameters_gives_no_estimate(tmp_path):
    trace = training("fused_moe_kernel", kinetoscope=COUNTED)
    assert trace.load(tmp_path).summary["model_flops"] is None
    assert trace.load(tmp_path, params=200).summary["model_flops"] == 3 * 10 * 6 * 200
