"""The plan and the findings, as every format words them."""

import pytest

from analyze.render import palette
from analyze.render.advice import advice_of
from analyze.render.charts import charts
from tests.builders import TraceBuilder
from tests.render.made import MARKUP, as_text, on_terminal, plan_row, report_of, with_rows, with_summary

FORMS = ("text", "md", "html", "xlsx")


def finding(code, title, alone_us, estimate="estimate", overlaps=None):
    texts = f"Seen {code}.", f"Repair {code}."
    return (code, title, 777.0, 0.777, alone_us, estimate, *texts, overlaps, "classes", None, None, None)


@pytest.fixture
def planned(small):
    """From 800 µs to 200 µs in four fixes."""
    ending = {"limit_step_us": 125.0, "obstacles": "CUDA graphs are ruled out."}
    plan = [
        plan_row("sync", 800.0, 0.0, 1.0, action="remove_syncs", risk="late values", pays_with="dataloader"),
        plan_row("dataloader", 500.0, 300.0, 1.6, action="loader_workers"),
        plan_row("host_pause", 400.0, 100.0, 2.0, estimate="upper bound"),
        plan_row("misaligned_gemm", 200.0, 200.0, 4.0, action="pad_dimensions", estimate="upper bound", **ending),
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
    lines = on_terminal(planned, width=300)
    start = lines.index("Plan: estimates for the unprofiled step")
    assert lines[start + 1 : start + 12] == [
        "Action Step Likely Saving Speed-up",
        "Now 800 µs",
        "1. remove_syncs 800 µs 720 to 880 µs none yet 1.00×",
        "2. loader_workers 500 µs 450 to 550 µs 300 µs 1.60×",
        "3. host_pause at best 400 µs 360 to 440 µs 100 µs 2.00×",
        "4. pad_dimensions at best 200 µs 180 to 220 µs 200 µs 4.00×",
        "1. Repair sync. Risk: late values.",
        "2. Repair dataloader.",
        "3. Title host_pause. Repair host_pause.",
        "4. Repair misaligned_gemm.",
        "remove_syncs pays only together with loader_workers. The step then takes 1.6 times its limit: 125 µs, with "
        "every op at its roofline and no waiting. CUDA graphs are ruled out. Try any combination: analyze whatif TRACE "
        "--apply ACTION --fix CODE",
    ]


@pytest.mark.parametrize("form", FORMS)
def test_the_plan_stands_between_the_verdict_and_the_figures(planned, form):
    text = as_text(planned, form)
    marks = ["-bound", "Plan: estimates", "800 µs", "1.60×", "at best 200 µs", "1.6 times", "GEMM share", "What to fix"]
    places = [text.index(mark, text.index("-bound")) for mark in marks]
    assert places == sorted(places)
    assert "pays only together with loader_workers." in text and "Repair sync. Risk: late values." in text


def test_after_a_larger_batch_the_plan_says_what_its_figures_are_for(small):
    plan = [plan_row("launch_bound", 1000.0, 300.0, 1.6, action="batch_factor=2", batch_factor=2.0)]
    text = as_text(with_summary(with_rows(report_of(small), plan=plan, findings=[]), estimated_step_us=800.0), "md")
    assert "| Now |  | 800 µs |" in text and "savings and speed-ups are for as many as now" in text


def test_findings_follow_the_plan_and_give_what_each_saves_alone(planned):
    assert [(advice.place, advice.saving) for advice in advice_of(planned)] == [
        (1, "next to nothing alone; pays only together with loader_workers"),
        (2, "about 80.0 µs a step alone (10%)"),
        (3, "up to 160 µs a step alone (20%)"),
        (4, "next to nothing alone; pays after the fixes above"),
        (None, "about 240 µs a step alone (30%); an alternative to the plan's fixes"),
        (None, "no saving to predict"),
    ]
    assert advice_of(planned)[4].evidence == "Seen launch_bound. Overlaps host_pause."


def test_the_terminal_gives_each_planned_change_once(planned):
    assert " ".join(on_terminal(planned)).count("Repair dataloader.") == 1


@pytest.mark.parametrize("form", FORMS)
def test_an_empty_plan_is_one_line(small, form):
    report = with_rows(report_of(small), plan=[], findings=[])
    top = as_text(report, form).partition("\nSheets\n")[0]
    assert top.count("No change was found that is worth 2% of the step.") == 1
    assert "What to fix" not in top and "Plan:" not in top and "plan" not in charts(report)


def test_the_chart_has_the_step_after_each_fix(planned):
    chart = charts(planned)["plan"]
    assert chart.labels == ["now", "1. remove_syncs", "2. loader_workers", "3. host_pause", "4. pad_dimensions"]
    assert chart.series[0].values == [800, 800, 500, 400, 200]
    assert chart.texts[2:4] == ["500 µs · 1.60×", "at best 400 µs · 2.00×"]
    assert chart.series[0].colours[2:4] == [palette.BETTER, "#66ADD6"]
    assert chart.note.endswith("remove_syncs pays only together with loader_workers.")


@pytest.mark.parametrize("form", FORMS)
def test_names_in_findings_stay_text(small, form):
    name = f"[red]{MARKUP}\x1b"
    plan = [plan_row("sync", 500.0, 100.0, 1.2, title=name, fix=name, risk=name, obstacles=name)]
    findings = [("sync", name, 100.0, 0.1, 100.0, "estimate", name, name, None, "classes", None, None, None)]
    text = as_text(with_rows(report_of(small), plan=plan, findings=findings), form)
    shown = 6 if form in ("text", "md") else 7  # these two do not repeat a planned fix
    assert "\x1b" not in text and text.count(r"\x1b") == shown
    assert text.count(f"[red]{MARKUP}") == (0 if form in ("md", "html") else shown)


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
