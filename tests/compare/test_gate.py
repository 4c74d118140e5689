"""The gate judges the mean of the same work, agrees with the verdict, and refuses what it cannot judge."""

import gzip
import re

import pytest
from pytest import approx

import analyze
from analyze.analysis.compare.comparison import TracePair
from analyze.analysis.compare.figures import FIGURES
from analyze.analysis.compare.gate import diff_gate
from analyze.render.formats import Style, render
from analyze.run.destination import FORMATS
from tests.builders import TraceBuilder, by
from tests.serving.server import GPU_US, Server
from tests.serving.test_workloads import language_pass

STEADY = [1000] * 3


def job(steps=STEADY, timed=None, **facts):
    """Each step is one product. `timed` are the steps that `capture` measured without the profiler."""
    if timed:
        facts |= {"unprofiled_steps_us": timed, "unprofiled_step_us": sorted(timed)[len(timed) // 2]}
    trace = TraceBuilder(kinetoscope=facts)
    for number, time in enumerate(steps):
        start = trace.now
        trace.run("aten::mm", "sgemm", gpu=time - 20, dims=[[64, 64], [64, 64]])
        trace.now = start + time
        trace.step(number, start, time)
    return trace


def server(batches, pause_us=0):
    """Every third decode follows a pause."""
    trace = Server()
    for number, requests in enumerate(batches):
        trace.pause(pause_us if number % 3 == 2 else 0)
        trace.decode(requests)
    return trace


def without(trace, *categories):
    trace.events = [event for event in trace.events if event["cat"] not in categories]
    return trace


class Pair:
    def __init__(self, folder, base, new):
        self.sides = [
            side.load(folder, name) if isinstance(side, TraceBuilder) else analyze.load(side)
            for side, name in ((base, "base.json"), (new, "new.json"))
        ]
        self.diff = analyze.diff(*self.sides)
        self.answer = self.diff.summary["verdict"], self.diff.summary["change"]
        self.sentence = self.diff._report.verdict

    def gate(self, figure=None, limit=0.03):
        """Why it fails, if it does."""
        gate = self.whole_gate(figure, limit)
        assert gate.status != "cannot judge", gate.message
        return gate.message if gate.status == "failed" else None

    def refusal(self, figure=None, limit=0.03):
        gate = self.whole_gate(figure, limit)
        assert gate.status == "cannot judge"
        return gate.message

    def whole_gate(self, figure, limit):
        return diff_gate(TracePair(*(side._report for side in self.sides)), limit, figure)


def test_every_third_step_counts(tmp_path):
    pair = Pair(tmp_path, job(timed=[990, 1000, 1010] * 2), job(timed=[1000, 1000, 2500] * 2))
    assert pair.answer == ("slower", approx(0.5))
    assert "unprofiled_step_us got worse by 50.0%" in pair.gate()
    assert "the median changed by +0.0%" in pair.sentence


@pytest.mark.parametrize("figure", ["tokens_per_s", "samples_per_s", "mfu_unprofiled"])
def test_rates_are_of_the_mean_step_too(tmp_path, figure):
    sizes = {"tokens_per_step": 100, "samples_per_step": 4}
    pair = Pair(tmp_path, job(timed=STEADY, **sizes), job(timed=[1000, 1000, 2500], **sizes))
    assert "by 33.3%" in pair.gate(figure)


def test_a_lower_rate_fails_and_a_higher_one_passes(tmp_path):
    fast, slow = (job([time] * 3, timed=[time] * 3, tokens_per_step=100, samples_per_step=4) for time in (1020, 2020))
    worse, better = Pair(tmp_path, fast, slow), Pair(tmp_path, slow, fast)
    for figure in ("mfu", "hfu", "mfu_unprofiled", "tokens_per_s", "samples_per_s"):
        assert f"{figure} got worse by 49.5%" in worse.gate(figure)  # 1 - 1,020 / 2,020
        assert better.gate(figure) is None
    assert "by 50.0%" in worse.gate("kernel_efficiency") and better.gate("kernel_efficiency") is None


def test_the_command_fails_on_a_lower_mfu(tmp_path, run_analyze):
    paths = job().write(tmp_path / "base.json"), job([1250] * 3).write(tmp_path / "new.json")
    done = run_analyze("diff", *paths, "--fail-above", "3%", "--fail-on", "mfu")
    assert (done.returncode, "mfu got worse by 20.0%" in done.stderr) == (1, True)


def test_totals_are_judged_per_step_however_many_were_recorded(tmp_path):
    pair = Pair(tmp_path, job([1020] * 6), job([1120] * 3))
    assert "gpu_time_us got worse by 10.0%" in pair.gate("gpu_time_us")


def test_a_trace_that_only_records_graphs_is_no_fast_step(tmp_path):
    recording = job()
    recording.call("cudaStreamBeginCapture", 15)
    assert re.search(r"new\.json only records graphs", Pair(tmp_path, job(), recording).refusal())


def test_a_stall_that_only_the_traced_steps_show_counts(tmp_path):
    pair = Pair(tmp_path, job(timed=[900] * 7), job([1000, 4000, 1000], timed=[900] * 7))
    assert pair.answer == ("slower", approx(3000 / 10 / 900)) and pair.gate()


def test_a_refused_diff_has_no_empty_table_in_markdown(tmp_path):
    Pair(tmp_path, job(), without(job(), "kernel")).diff.save(tmp_path / "comment.md")
    text = (tmp_path / "comment.md").read_text(encoding="utf-8")
    assert "do not compare" in text and "|" not in text


def test_a_large_change_amid_noise_is_never_the_same(tmp_path):
    assert Pair(tmp_path, job([500, 1500] * 3), job([700, 1700] * 3)).answer == ("unsure", approx(0.2))


@pytest.mark.parametrize("unit", ["token", "sample"])
@pytest.mark.parametrize("timed", [None, STEADY])
def test_fewer_tokens_in_the_same_time_are_slower(tmp_path, unit, timed):
    pair = Pair(tmp_path, *(job(timed=timed, **{f"{unit}s_per_step": count}) for count in (8000, 6000)))
    assert pair.answer == ("slower", approx(1 / 3))
    assert pair.diff.summary["judged"] == f"step_per_{unit}_us"
    assert f"step_per_{unit}_us got worse by 33.3%" in pair.gate()
    assert f"time per {unit} changed by +33.3%" in pair.sentence and "6,000" in pair.sentence
    assert pair.gate("step_us") is None


def test_a_longer_step_with_still_more_tokens_passes(tmp_path):
    pair = Pair(tmp_path, job(tokens_per_step=100), job([1500] * 3, tokens_per_step=200))
    assert (pair.answer, pair.gate()) == (("faster", approx(-0.25)), None)


def test_a_rate_without_the_profiler_is_not_set_against_one_with_it(tmp_path):
    pair = Pair(tmp_path, job(tokens_per_step=100), job([1250] * 3, timed=[800] * 3, tokens_per_step=100))
    assert "by 20.0%" in pair.gate("tokens_per_s")


def test_steps_timed_after_the_profiler_are_not_set_against_those_before(tmp_path):
    pair = Pair(tmp_path, job(timed=[990] * 3, unprofiled_after_profiler=True), job([1100] * 3, timed=[990] * 3))
    assert (pair.diff.summary["basis"], pair.answer) == ("traced", ("slower", approx(0.1)))


def test_a_change_of_just_the_limit_passes(tmp_path):
    pair = Pair(tmp_path, job(), job([1030] * 3))
    assert pair.gate() is None and pair.gate(limit=0.029)


def test_pauses_between_decodes_count(tmp_path):
    pair = Pair(tmp_path, server([8] * 9), server([8] * 9, pause_us=3 * GPU_US))
    assert pair.answer == ("slower", approx(1, abs=0.01))
    assert "like_iteration_us got worse" in pair.gate() and "host gap" in pair.sentence.replace("_", " ")


def test_like_prefills_compare_per_token(tmp_path):
    base, new = Server(), Server()
    base.prefill(2100)
    new.prefill(2000)
    pair = Pair(tmp_path, base, new)
    assert pair.answer[1] == approx(0.05) and pair.gate()


def test_servers_with_no_like_iteration_do_not_compare(tmp_path):
    pair = Pair(tmp_path, server([8] * 30), server([16]))
    assert pair.answer == ("unsure", None) and not pair.diff._report.headline
    assert pair.sentence.startswith("base.json and new.json do not compare") and "%" not in pair.sentence
    for figure in (None, "step_us", "decode_us"):
        assert re.search(r"do not compare.*same load", pair.refusal(figure))


def test_a_few_like_iterations_can_fail_the_gate_but_not_pass_it(tmp_path):
    assert re.search(r"only 25\.0% of the time", Pair(tmp_path, server([8] * 3), server([8] * 3 + [4] * 9)).refusal())
    assert Pair(tmp_path, server([8] * 3), server([8] * 3 + [4] * 9, pause_us=100)).gate()


def test_the_steps_of_servers_under_different_loads_are_not_gated(tmp_path):
    pair = Pair(tmp_path, server([8] * 9 + [16]), server([8] * 3))
    assert pair.gate() is None
    assert re.search("hold different iterations", pair.refusal("gpu_time_us"))


def test_a_marked_step_that_generates_fewer_tokens_is_not_faster(tmp_path):
    def generating(decodes):
        trace = Server()
        with trace.marked("ProfilerStep#1"):
            language_pass(trace, 4, 100, 100)
            for keys in range(101, 101 + decodes):
                language_pass(trace, 4, 1, keys)
        return trace

    pair = Pair(tmp_path, generating(8), generating(3))
    assert (pair.diff.summary["basis"], pair.answer[0]) == ("iterations", "same")


def cut_among_kernels(folder):
    trace = job()
    trace.events.sort(key=lambda event: event["cat"] == "kernel")
    path = trace.write(folder / "bad.json")
    path.write_text(path.read_text().rpartition('"cat": "kernel"')[0])
    return path


def no_kernels(folder):
    return without(job(), "kernel").write(folder / "bad.json")


def no_whole_step(folder):
    trace = without(job([500], stopped_by="RuntimeError"), "user_annotation")
    trace.range("unfinished step", 0, 500)
    return trace.write(folder / "bad.json")


def died_later(folder):
    return job(stopped_by="OutOfMemoryError").write(folder / "bad.json")


def cut_at_its_end(folder):
    path = job().write(folder / "bad.json")
    path.write_bytes(gzip.compress(path.read_bytes())[:-6])
    return path


def host_only(folder):
    return without(job(), "kernel", "cuda_runtime").write(folder / "bad.json")


def no_steps_marked(folder):
    return without(job(), "user_annotation").write(folder / "bad.json")


NO_VERDICT = [cut_among_kernels, no_kernels, no_whole_step]


@pytest.mark.parametrize("bad", [*NO_VERDICT, died_later, cut_at_its_end, host_only, no_steps_marked])
@pytest.mark.parametrize("order", [1, -1])
def test_a_trace_that_cannot_be_judged_is_refused_on_either_side(tmp_path, bad, order):
    pair = Pair(tmp_path, *[job(), bad(tmp_path)][::order])
    for figure in (None, *FIGURES):
        assert re.search(r"bad\.json", pair.refusal(figure))


@pytest.mark.parametrize("bad", NO_VERDICT)
def test_it_gives_no_verdict_to_a_diff_or_to_scaling(tmp_path, bad):
    pair = Pair(tmp_path, job(), path := bad(tmp_path))
    scaling = analyze.scaling([tmp_path / "base.json", path], sizes=[1, 2])
    assert (pair.answer, scaling.summary["regime"]) == (("unsure", None), None)
    for result in (pair.diff, scaling):
        assert result._report.verdict.startswith("The traces do not compare. bad.json: ") and not result.plots
        assert all(render(result._report, None, form, Style()) for form in FORMATS)


def test_a_refusal_exits_2_and_still_writes_the_report(tmp_path, run_analyze):
    paths, comment = (job().write(tmp_path / "base.json"), cut_among_kernels(tmp_path)), tmp_path / "comment.md"
    done = run_analyze("diff", *paths, "--fail-above", "3%", "-o", comment)
    assert (done.returncode, "record it again" in done.stderr.splitlines()[-1]) == (2, True)
    assert "do not compare" in comment.read_text()


def test_cpu_jobs_are_gated_but_not_on_gpu_figures(tmp_path):
    base, new = TraceBuilder(device=None), TraceBuilder(device=None)
    base.op("aten::mm", 0, 100)
    new.op("aten::mm", 0, 110)
    pair = Pair(tmp_path, base, new)
    assert "by 10.0%" in pair.gate()
    assert re.search("no GPU work", pair.refusal("gpu_time_us"))


def test_a_costlier_recording_of_the_base_does_not_hide_a_slower_host(tmp_path):
    base, new = TraceBuilder(), TraceBuilder()
    for _ in range(50):
        for trace in (base, new):
            start = trace.now
            trace.run("aten::add", gpu=1, host=40)
        for depth in range(20):
            base.event("python_function", f"net.py({depth}): f", start + 10 + depth, 0.5)
    pair = Pair(tmp_path, base, new)
    assert by(pair.diff, "figures", "figure", "change")["step_us"] == 0
    assert re.search("same options", pair.refusal())
