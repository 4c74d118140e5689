"""The order of fixes: first with steps that are given by a formula, then on traces."""

import pytest

from analyze.analysis.findings.plan import Candidate, PlannedFix, make_plan, shortened
from tests.builders import TraceBuilder, by
from tests.findings.test_rules import BIG

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def planned(limits, savings, doubts=(), **candidates):
    """The step is the longest of `limits`; a fix takes some time from one of them, or at worst `doubts` less."""

    def step(fixed):
        return max(time - sum(savings[code].get(name, 0) for code in fixed) for name, time in limits.items())

    def slowest(fixed):
        return step(fixed) + sum(dict(doubts).get(code, 0) for code in fixed)

    plan = make_plan(step, {code: candidates.get(code, Candidate()) for code in savings}, slowest)
    codes = [fix.code for fix in plan]
    return [(fix.code, step(codes[:count]), *fix.pays_with) for count, fix in enumerate(plan, 1)]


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
    assert planned({"gpu": 100}, savings, hope=Candidate(is_unsure=True)) == [("sure", 80), ("hope", 50)]


def test_only_a_large_upper_bound_rests_on_another():
    unsure = dict.fromkeys(("hope", "wish"), Candidate(is_unsure=True))
    assert planned({"gpu": 100}, {"hope": {"gpu": 30}, "wish": {"gpu": 15}}, **unsure) == [("hope", 70)]
    assert planned({"gpu": 100}, {"hope": {"gpu": 30}, "wish": {"gpu": 20}}, **unsure) == [("hope", 70), ("wish", 50)]


@pytest.mark.parametrize(("doubt", "last"), [(0, ("small", 46)), (12, ("large", 50))])
def test_it_stops_where_the_next_gain_is_within_the_error(doubt, last):
    """4 of 50 is 8%. A step that may well be 62 is usually off by half of that way: 10%."""
    assert planned({"gpu": 100}, {"large": {"gpu": 50}, "small": {"gpu": 4}}, {"large": doubt})[-1] == last


def test_a_gain_of_a_few_percent_is_a_plan_only_by_itself():
    assert planned({"gpu": 100}, {"tiny": {"gpu": 3}}) == [("tiny", 97)]
    assert planned({"gpu": 100}, {"tiny": {"gpu": 3}, "large": {"gpu": 20}}) == [("large", 80)]


def test_a_plan_has_five_rows_at_most_and_ends_on_one_that_pays():
    assert [fix.code for fix in shortened([PlannedFix(code) for code in "abcdefg"])] == list("abcde")
    plan = [*map(PlannedFix, "abcd"), PlannedFix("e", ("f",)), PlannedFix("f")]
    assert [fix.code for fix in shortened(plan)] == list("abcd")


def test_what_might_well_make_the_job_slower_is_not_advised_alone():
    assert planned({"gpu": 100}, {"risky": {"gpu": 10}}, {"risky": 15}) == []


def test_a_fix_that_a_later_one_makes_needless_is_dropped():
    def step(fixed):
        return 40 if {"compile", "graphs"} <= set(fixed) else 60 if "layout" in fixed else 100

    plan = make_plan(step, {"layout": Candidate(), "graphs": Candidate(follows="compile"), "compile": Candidate()})
    assert plan == [("compile", ("graphs",)), ("graphs", ())]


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
    assert (overlaps["recompute"], overlaps["no_tensor_cores"]) == ("no_tensor_cores", "recompute")
    assert "recompute" not in (overlaps["elementwise_chain"] or "")


def test_a_fix_too_small_to_list_can_still_be_asked_for(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::mm", "cutlass_tensorop_bf16_align1", gpu=2000, dims=[[4096, 4096], [4096, 6401]])
    trace.run("aten::mm", "gemm_bf16", gpu=1000, dims=BIG)
    trace.run("aten::mm", "gemm_bf16", gpu=98_000, dims=[[98 * 4096, 4096], [4096, 6400]])
    result = trace.load(tmp_path)
    assert result.table("findings").is_empty() and result.table("plan").is_empty()
    changes = result.whatif(fix="misaligned_gemm").table("changes")
    assert changes["saving_unprofiled_us"][0] == pytest.approx(1000, rel=0.02)
