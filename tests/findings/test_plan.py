"""The order of fixes: first with steps that are given by a formula, then on traces."""

import pytest

from analyze.analysis.findings.plan import make_plan
from tests.builders import TraceBuilder, by
from tests.findings.test_rules import BIG

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def planned(limits, savings, unsure=()):
    """The step is the longest of `limits`; each fix takes some time from one of them."""

    def step(fixed):
        return max(time - sum(savings[code].get(name, 0) for code in fixed) for name, time in limits.items())

    plan = make_plan(step, dict.fromkeys(savings, 0.02), unsure)
    return [(fix.code, fix.step_ns, *fix.pays_with) for fix in plan]


def test_the_largest_gain_comes_first_and_what_gains_nothing_is_left_out():
    savings = {"small": {"gpu": 10}, "large": {"gpu": 30}, "hidden": {"host": 20}}
    assert planned({"gpu": 100, "host": 40}, savings) == [("large", 70), ("small", 60)]


def test_two_fixes_that_pay_only_together_beat_a_small_one_that_pays_alone():
    savings = {"small": {"gpu": 5, "host": 5}, "kernels": {"gpu": 60}, "loader": {"host": 60}}
    assert planned({"gpu": 100, "host": 100}, savings) == [("kernels", 100, "loader"), ("loader", 40), ("small", 35)]


def test_so_do_three():
    limits = dict.fromkeys("abc", 100)
    savings = {"idle": {}, **{name: {name: 50} for name in limits}}
    assert planned(limits, savings) == [("a", 100, "b", "c"), ("b", 100, "c"), ("c", 50)]


def test_a_sure_gain_goes_before_a_somewhat_larger_upper_bound():
    savings = {"hope": {"gpu": 30}, "sure": {"gpu": 20}}
    assert planned({"gpu": 100}, savings, unsure=["hope"]) == [("sure", 80), ("hope", 50)]


@pytest.fixture
def tangle(tmp_path):
    """Loading takes 20 ms a step, and hides 16 ms of GEMMs. Padded, each would take 1 ms, as one of them does."""
    trace = TraceBuilder()
    for step in range(3):
        with trace.inside(f"ProfilerStep#{step}"):
            trace.range(LOADER, trace.now, 20_000)
            trace.now += 20_000
            trace.run("aten::mm", "gemm_bf16", gpu=1000, dims=BIG)
            for _ in range(4):
                trace.run("aten::mm", "cutlass_tensorop_bf16_align1", gpu=3750, dims=[[4096, 4096], [4096, 6401]])
    return trace.load(tmp_path, steps="1-")


def test_a_fix_saves_no_more_than_the_next_limit_allows(tangle):
    savings = by(tangle, "findings", "code", "saving_unprofiled_us")
    assert savings == {"dataloader": pytest.approx(4000, rel=0.01), "misaligned_gemm": 0}


def test_the_plan_gives_the_step_after_each_fix_as_whatif_does(tangle):
    plan = by(tangle, "plan", "code", "step_us")
    assert list(plan.items()) == [
        ("dataloader", pytest.approx(16_000, rel=0.002)),
        ("misaligned_gemm", pytest.approx(5 * 1000, rel=0.002)),
    ]
    assert tangle.whatif(fix=plan).summary["predicted_step_us"] == plan["misaligned_gemm"]
    assert tangle.whatif(fix="dataloader").table("plan")["code"].to_list() == ["misaligned_gemm"]


def test_fixes_of_the_same_work_overlap(tmp_path):
    trace = TraceBuilder()
    trace.node("MmBackward0", 0, 20, seq=1)
    trace.now = 1
    trace.run("aten::mm", "ampere_sgemm", gpu=12_000, dims=BIG, dtype="float", seq=9, tid=2)
    trace.now = 20
    for op in ["aten::mul", "aten::add"] * 3:
        trace.run(op, gpu=1000)
    overlaps = by(trace.load(tmp_path), "findings", "code", "overlaps")
    assert overlaps == {"recompute": "no_tensor_cores", "no_tensor_cores": "recompute", "elementwise_chain": None}


def test_a_fix_too_small_to_list_can_still_be_asked_for(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::mm", "cutlass_tensorop_bf16_align1", gpu=2000, dims=[[4096, 4096], [4096, 6401]])
    trace.run("aten::mm", "gemm_bf16", gpu=1000, dims=BIG)
    trace.run("aten::mm", "gemm_bf16", gpu=98_000, dims=[[98 * 4096, 4096], [4096, 6400]])
    result = trace.load(tmp_path)
    assert result.table("findings").is_empty() and result.table("plan").is_empty()
    changes = result.whatif(fix="misaligned_gemm").table("changes")
    assert changes["saving_unprofiled_us"][0] == pytest.approx(1000, abs=2)
