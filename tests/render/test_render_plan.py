"""The plan and the findings, as every format words them."""

import pytest

from analyze.render import palette
from analyze.render.advice import advice_of
from analyze.render.charts import charts
from tests.builders import TraceBuilder
from tests.render.made import MARKUP, as_text, on_terminal, report_of, with_rows, with_summary

FORMS = ("text", "md", "html", "xlsx")


def finding(code, title, alone_us, estimate="estimate", overlaps=None):
    texts = f"Seen {code}.", f"Repair {code}."
    return (code, title, 777.0, 0.777, alone_us, estimate, *texts, overlaps, "classes", None, None, None)


@pytest.fixture
def planned(small):
    """From 800 µs to 200 µs in four fixes."""
    plan = [
        ("sync", "Host syncs drain the queue of the GPU", 800.0, 0.0, 1.0, "estimate", "dataloader"),
        ("dataloader", "Data is late", 500.0, 300.0, 1.6, "estimate", None),
        ("host_pause", "The host pauses", 400.0, 100.0, 2.0, "upper bound", None),
        ("misaligned_gemm", "GEMMs are odd", 200.0, 200.0, 4.0, "upper bound", None),
    ]
    findings = [
        finding("launch_bound", "Launches are slow", 240.0, overlaps="host_pause"),
        finding("host_pause", "The host pauses", 160.0, "upper bound"),
        finding("dataloader", "Data is late", 80.0),
        finding("misaligned_gemm", "GEMMs are odd", 1.0),
        finding("sync", "Host syncs drain the queue of the GPU", 0.0),
        finding("profiler_overhead", "The profiler is slow", None, None),
    ]
    return with_summary(with_rows(report_of(small), plan=plan, findings=findings), estimated_step_us=800.0)


def test_the_plan_goes_from_the_estimated_step_fix_by_fix(planned):
    lines = on_terminal(planned)
    start = lines.index("Plan: estimates for the unprofiled step")
    assert lines[start + 1 : start + 8] == [
        "Fix Code Step Saving Speed-up",
        "Now 800 µs",
        "1. Host syncs drain the queue of the GPU sync 800 µs none yet 1.00×",
        "2. Data is late dataloader 500 µs 300 µs 1.60×",
        "3. The host pauses host_pause at best 400 µs 100 µs 2.00×",
        "4. GEMMs are odd misaligned_gemm at best 200 µs 200 µs 4.00×",
        "sync pays only together with dataloader. Try any combination: analyze whatif TRACE --fix CODE",
    ]


@pytest.mark.parametrize("form", FORMS)
def test_the_plan_stands_between_the_verdict_and_the_figures(planned, form):
    text = as_text(planned, form)
    marks = [
        "-bound",
        "Plan: estimates",
        "800 µs",
        "1.60×",
        "at best 200 µs",
        "GEMM share",
        "What to fix",
        "Repair sync.",
    ]
    places = [text.index(mark, text.index("-bound")) for mark in marks]
    assert places == sorted(places)
    assert "sync pays only together with dataloader." in text and "misaligned_gemm" in text


def test_a_narrow_terminal_wraps_titles_and_then_drops_them_but_keeps_codes(planned):
    wrapped = on_terminal(planned, width=84)
    first = wrapped.index("1. Host syncs drain the queue sync 800 µs none yet 1.00×")
    assert wrapped[first + 1] == "of the GPU"
    assert "4. misaligned_gemm at best 200 µs 200 µs 4.00×" in on_terminal(planned, width=60)


def test_findings_follow_the_plan_and_give_what_each_saves_alone(planned):
    assert [(advice.place, advice.saving) for advice in advice_of(planned)] == [
        (1, "next to nothing alone; pays only together with dataloader"),
        (2, "about 80.0 µs a step alone (10%)"),
        (3, "up to 160 µs a step alone (20%)"),
        (4, "next to nothing alone; pays after the fixes above"),
        (None, "about 240 µs a step alone (30%); an alternative to the plan's fixes"),
        (None, "no saving to predict"),
    ]
    assert advice_of(planned)[4].evidence == "Seen launch_bound. Overlaps host_pause."


def test_the_terminal_says_how_to_do_the_first_three_fixes(planned):
    fixes = [line for line in on_terminal(planned) if line.startswith("Repair")]
    assert fixes == ["Repair sync.", "Repair dataloader.", "Repair host_pause."]


@pytest.mark.parametrize("form", FORMS)
def test_an_empty_plan_is_one_line(small, form):
    report = with_rows(report_of(small), plan=[], findings=[])
    top = as_text(report, form).partition("\nSheets\n")[0]
    assert top.count("No change was found that is worth 2% of the step.") == 1
    assert "What to fix" not in top and "Plan:" not in top and "plan" not in charts(report)


def test_the_chart_has_the_step_after_each_fix(planned):
    chart = charts(planned)["plan"]
    assert chart.labels == ["now", "1. sync", "2. dataloader", "3. host_pause", "4. misaligned_gemm"]
    assert chart.series[0].values == [800, 800, 500, 400, 200]
    assert chart.texts[2:4] == ["500 µs · 1.60×", "at best 400 µs · 2.00×"]
    assert chart.series[0].colours[2:4] == [palette.BETTER, "#66ADD6"]
    assert chart.note.endswith("sync pays only together with dataloader.")


@pytest.mark.parametrize("form", FORMS)
def test_names_in_findings_stay_text(small, form):
    name = f"[red]{MARKUP}\x1b"
    plan = [("sync", name, 500.0, 100.0, 1.2, "estimate", None)]
    findings = [("sync", name, 100.0, 0.1, 100.0, "estimate", name, name, None, "classes", None, None, None)]
    text = as_text(with_rows(report_of(small), plan=plan, findings=findings), form)
    assert "\x1b" not in text and text.count(r"\x1b") == 4
    assert text.count(f"[red]{MARKUP}") == (0 if form in ("md", "html") else 4)


def test_a_plan_that_starts_above_the_measured_step_says_why(planned):
    assert "Now, with the slow steps 800 µs" in on_terminal(with_summary(planned, estimated_step_us=500.0))


def test_the_headline_gives_the_measured_step_with_and_without_the_slow_ones(tmp_path):
    """One of three steps takes 3,000 µs longer, which adds 1,000 µs to the mean."""
    trace = TraceBuilder(kinetoscope={"format": 1, "unprofiled_step_us": 900})
    for step, (start, length) in enumerate([(0, 1000), (1000, 4000), (5000, 1000)]):
        trace.step(step, start, length)
        trace.kernel("k", start + 10, 800, launch=start + 1)
    lines = on_terminal(report_of(trace.load(tmp_path)))
    assert "Unprofiled step 900 µs a usual one; with the slow steps, as in the plan, 1.90 ms" in lines
