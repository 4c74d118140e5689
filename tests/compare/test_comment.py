"""A diff tells one story: the gate, the change and its finding first, and tables of the step that was judged."""

import pytest
from pytest import approx

import analyze
from tests.builders import by
from tests.compare.test_gate import Pair, job
from tests.compare.test_stored import EXPERTS

SCREENFUL = 24  # lines


def host_bound(step_us, timed_us, loading_us=0):
    """Each step has a kernel of 400 µs, and may wait for its batch."""
    trace = job([], timed=[timed_us] * 3)
    for number in range(3):
        start = trace.now
        if loading_us:
            trace.range("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", start, loading_us)
            trace.now += loading_us
        trace.run("aten::mm", "sgemm", gpu=400, dims=[[64, 64], [64, 64]])
        trace.now = start + step_us
        trace.step(number, start, step_us)
    return trace


def test_the_comment_leads_with_the_gate_the_change_and_the_finding(run_analyze):
    done = run_analyze("diff", *EXPERTS, "--fail-above", "3%", "--format", "md")
    lines = [line for line in done.stdout.partition("<details>")[0].splitlines() if line]
    assert done.returncode == 1 and len(lines) < SCREENFUL
    assert lines[1].startswith("**Gate: failed.** unprofiled_step_us got worse by")
    assert lines[2].index("New finding: Experts run one at a time") < lines[2].index("host idle time")
    assert lines[3].startswith("- **New: Experts run one at a time.**") and "grouped GEMM" in lines[3]


@pytest.mark.parametrize(("new", "said"), [(job(), "passed"), (job(stopped_by="ValueError"), "cannot judge")])
def test_the_comment_has_any_outcome_of_the_gate(tmp_path, run_analyze, new, said):
    traces = job().write(tmp_path / "base.json"), new.write(tmp_path / "new.json")
    assert f"**Gate: {said}.**" in run_analyze("diff", *traces, "--fail-above", "3%", "--format", "md").stdout
    assert "Gate" not in run_analyze("diff", *traces, "--format", "md").stdout


def test_a_finding_that_went_is_named():
    text = analyze.diff(*reversed(EXPERTS))._repr_markdown_()
    assert "Finding gone: Experts run one at a time" in text and "- **Gone: Experts run one at a time.**" in text


def test_the_profiler_s_cost_comes_out_of_the_host_s_idle_time_and_not_the_loader_s(tmp_path):
    """It costs 300 µs of the 600 that the GPU waits for the host, in both."""
    pair = Pair(tmp_path, host_bound(1000, 700), host_bound(1500, 1200, loading_us=500))
    base, new = (by(pair.diff, "waterfall", "activity", f"{side}_unprofiled_us") for side in ("base", "new"))
    assert (sum(base.values()), sum(new.values())) == approx((700, 1200))
    assert (base["gemm"], new["gemm"], new["idle: dataloader"]) == (400, 400, 500)
    assert base["idle: host"] + base["idle: launch_latency"] == approx(300)
    assert "dataloader idle time (about +500 µs)" in pair.sentence
    figures = {figure.label: figure.value for figure in pair.diff._report.headline}
    assert (next(iter(figures)), figures["GPU idle"]) == ("Unprofiled step", "300 µs → 800 µs")
    assert "| idle: dataloader | 0.0 µs | 500 µs | +500 µs |" in pair.diff._repr_markdown_()


def test_timed_steps_that_are_slower_than_the_traced_ones_blame_no_activity(tmp_path):
    pair = Pair(tmp_path, host_bound(1000, 1000), host_bound(1000, 1400))
    assert pair.diff.table("waterfall").select("activity", "delta_unprofiled_us").row(0) == ("profiler and noise", 400)
    assert "time that the traced steps do not explain (about +400 µs)" in pair.sentence


def test_an_activity_is_named_before_a_lesser_part_that_none_explains(tmp_path):
    """Of 500 µs more, the loader has 150, the host 150, and 200 are not in the trace."""
    pair = Pair(tmp_path, host_bound(1000, 1000), host_bound(1300, 1500, loading_us=150))
    assert "most of all through dataloader idle time (about +150 µs)" in pair.sentence


def test_a_traced_verdict_has_no_unprofiled_columns(tmp_path):
    assert Pair(tmp_path, job(), job([1500] * 3)).diff.table("waterfall")["delta_unprofiled_us"].count() == 0
