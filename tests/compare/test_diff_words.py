"""What a diff says, and what it declines to compare."""

import analyze
from tests.builders import TraceBuilder
from tests.render.made import as_text, report_of


def run(path, mlp_us, idle_us=20, has_modules=True, unprofiled_us=None):
    """Three steps of 1,000 µs in attention, then the MLP, then idle time."""
    timed = {"unprofiled_step_us": unprofiled_us, "unprofiled_steps_us": [unprofiled_us] * 3}
    trace = TraceBuilder(**({"kinetoscope": timed} if unprofiled_us else {}))
    for step in range(3):
        start, length = trace.now, 1000 + mlp_us + idle_us
        for module, op, kernel, time in (
            ("attn", "aten::softmax", "softmax", 1000),
            ("mlp", "aten::mm", "sgemm", mlp_us),
        ):
            with trace.inside(f"module/{module}/{module}" if has_modules else module):
                trace.run(op, kernel, gpu=time)
        trace.now = start + length
        trace.step(step, start, length)
    return trace.write(path)


def test_modules_are_not_compared_when_one_trace_has_none(tmp_path):
    result = analyze.diff(run(tmp_path / "a.json", 500), run(tmp_path / "b.json", 500, has_modules=False))
    assert result.table("modules").is_empty() and result.table("categories").is_empty()
    assert result.table("ops").height == 2
    text = " ".join(as_text(report_of(result), "text").split())
    assert "Modules and categories are not compared: the new trace does not show them" in text
    assert "work can seem to move between parts" in text


def test_the_verdict_names_the_module_that_explains_the_change(tmp_path):
    verdict = report_of(analyze.diff(run(tmp_path / "a.json", 500), run(tmp_path / "b.json", 800))).verdict
    assert verdict.endswith("most of all through gemm (+300 µs). Module mlp explains it: +300 µs of GPU time.")


def test_no_module_is_blamed_for_a_small_share_of_the_change(tmp_path):
    verdict = report_of(analyze.diff(run(tmp_path / "a.json", 500), run(tmp_path / "b.json", 550, 470))).verdict
    assert verdict.startswith("Slower") and "mlp" not in verdict  # it has 50 of the 500


def test_the_cause_is_in_the_terms_of_the_change(tmp_path):
    # Traced, idle time falls by 2,000 µs. Without the profiler the step falls by 900, of which the GEMM has 100.
    base = run(tmp_path / "a.json", 500, idle_us=3000, unprofiled_us=3000)
    new = run(tmp_path / "b.json", 400, idle_us=1000, unprofiled_us=2100)
    verdict = report_of(analyze.diff(base, new)).verdict
    assert "-30.0%" in verdict and verdict.endswith("idle time (about -800 µs).")


def test_a_cause_larger_than_the_change_comes_with_what_offsets_it(tmp_path):
    verdict = report_of(analyze.diff(run(tmp_path / "a.json", 500, 60), run(tmp_path / "b.json", 800, 20))).verdict
    assert "gemm (+300 µs), partly offset by" in verdict and "(-40.0 µs)" in verdict


def test_figures_have_names_and_units(tmp_path):
    result = analyze.diff(run(tmp_path / "a.json", 480), run(tmp_path / "b.json", 780))
    assert "| Step | 1.50 ms | 1.80 ms | +300 µs | +20.0% |" in as_text(report_of(result), "md", "figures")
    assert result.table("figures").row(0)[:3] == ("step_us", 1500, 1800)
