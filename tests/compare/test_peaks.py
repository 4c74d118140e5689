"""`diff` explains a change of the peak of memory, and its gate judges it."""

import re

import pytest

from analyze.analysis.compare.comparison import TracePair
from analyze.analysis.compare.diff import diff_report
from tests.builders import by
from tests.compare.holding import MIB, failure, holding, only_failure
from tests.compare.test_gate import Pair, job
from tests.render.made import as_text, on_terminal, report_of, with_rows

PEAK = "peak_allocated_bytes"
ROSE = (
    "Peak memory rose from 510 MiB to 710 MiB (+39.2%), "
    "most of all through activations (+200 MiB; all in layers.N.mlp)."
)


def changes(pair, table, *keys):
    rows = pair.diff.table(table).select(*keys, "delta_bytes").rows()
    return {tuple(key): delta / MIB for *key, delta in rows if delta}


def test_the_change_goes_to_its_kind_and_to_like_modules(tmp_path):
    pair = Pair(tmp_path, holding(), holding(activations=300))
    assert changes(pair, "memory_kinds", "kind") == {("activations",): 200}
    assert changes(pair, "memory_modules", "module", "kind") == {("layers.N.mlp", "activations"): 200}
    assert by(pair.diff, "memory_kinds", "kind", "change") == {"activations": 0.5, "parameters": 0, "temporaries": 0}
    assert pair.diff.summary["peak_verdict"] == "higher" and pair.sentence.endswith(ROSE)


def test_a_peak_in_another_phase_adds_up_and_says_what_offsets_it(tmp_path):
    """From 100 + 400 + 10 in backward to 100 + 700 in the optimizer."""
    pair = Pair(tmp_path, holding(), holding(update=700))
    assert changes(pair, "memory_kinds", "kind") == {("temporaries",): 690, ("activations",): -400}
    assert sum(changes(pair, "memory_modules", "module", "kind").values()) == 290
    assert pair.sentence.endswith(
        "most of all through temporaries (+690 MiB; all outside modules), partly offset by activations (-400 MiB). "
        "The peak moved from backward to the optimizer."
    )


def test_a_small_change_is_not_in_the_verdict_but_a_tight_gate_explains_it(tmp_path):
    """10 more on 510."""
    pair = Pair(tmp_path, holding(), holding(activations=205))
    assert pair.diff.summary["peak_verdict"] == "same" and "Peak memory" not in pair.sentence
    assert "Peak memory by kind" not in on_terminal(report_of(pair.diff))
    assert pair.gate(PEAK, 0.02) is None
    assert pair.gate(PEAK, 0.01).endswith("most of all through activations (+10 MiB; all in layers.N.mlp).")


def test_the_gate_fails_only_upwards(tmp_path):
    assert Pair(tmp_path, holding(), holding(activations=300)).gate(PEAK) == (
        f"peak_allocated_bytes got worse by 39.2%, more than the allowed 3.0%. {ROSE}"
    )
    lower = Pair(tmp_path, holding(activations=300), holding())
    assert lower.gate(PEAK) is None and lower.diff.summary["peak_verdict"] == "lower"


def test_weights_that_one_trace_names_more_finely_do_not_come_and_go(tmp_path):
    pair = Pair(tmp_path, holding(), holding(weights=".up"))
    assert by(pair.diff, "memory_modules", "kind", "new_bytes")["parameters"] == 100 * MIB
    assert changes(pair, "memory_modules", "module", "kind") == {}


def test_traces_that_share_no_module_are_compared_by_kind_alone(tmp_path):
    pair = Pair(tmp_path, holding(), holding(activations=300, path="blocks.{}.ffn"))
    assert pair.diff.table("memory_modules").is_empty()
    assert pair.sentence.endswith("most of all through activations (+200 MiB).")
    assert any("not compared by module" in note for note in report_of(pair.diff).notes)


def test_without_events_the_peak_has_no_causes(tmp_path):
    pair = Pair(tmp_path, job(peak_allocated_bytes=400 * MIB), holding())
    assert pair.diff.table("memory_kinds").is_empty()
    assert pair.gate(PEAK).endswith("from 400 MiB to 510 MiB (+27.5%). Record both with memory events to see why.")
    unknown = Pair(tmp_path, job(), holding())
    assert unknown.diff.summary["peak_verdict"] is None
    assert re.search(r"unknown in base\.json\. Record with `capture`", unknown.refusal(PEAK))


@pytest.mark.parametrize(
    "died",
    [
        lambda: holding(failing=1500),
        lambda: holding(out_of_memory=failure(40)),
        lambda: job(out_of_memory={"step": 40}),  # nothing else is known of it
        only_failure,
    ],
)
@pytest.mark.parametrize("figure", [None, PEAK])
def test_a_job_that_ran_out_of_memory_is_named_and_never_passes(tmp_path, died, figure):
    pair = Pair(tmp_path, holding(), died())
    assert "ran out of memory" in pair.sentence.partition("new.json")[2]
    assert re.search(r"new\.json.*ran out of memory", pair.refusal(figure, limit=100))


def test_a_file_with_only_the_failure_still_explains_its_memory(tmp_path):
    pair = Pair(tmp_path, holding(), only_failure())
    assert changes(pair, "memory_kinds", "kind") == {("activations",): 1400, ("temporaries",): -10}
    assert "rose from 510 MiB to 1.86 GiB" in pair.sentence and "moved" not in pair.sentence


def test_a_job_that_died_early_is_not_said_to_have_a_lower_peak(tmp_path):
    pair = Pair(tmp_path, holding(), only_failure(activations=50, requested=3000))
    assert pair.diff.summary["peak_verdict"] is None and "fell" not in pair.sentence


@pytest.mark.parametrize("form", ["text", "md", "html", "xlsx"])
def test_every_format_has_the_explanation(tmp_path, form):
    text = " ".join(as_text(report_of(Pair(tmp_path, holding(), holding(activations=300)).diff), form).split())
    assert ROSE in text
    assert form == "html" or "Peak memory by module" in text


def test_a_finding_with_no_time_shows_its_bytes(tmp_path):
    pair = Pair(tmp_path, holding(), holding())
    rows = [
        {"code": "sync", "title": "Syncs", "saving_us": 50.0, "saving_bytes": 7 * MIB},
        {"code": "full_logits", "title": "Logits", "saving_us": 0.0, "saving_bytes": 300 * MIB},
    ]
    base, new = (with_rows(report_of(side), findings=found) for side, found in zip(pair.sides, ([], rows), strict=True))
    lines = on_terminal(diff_report(TracePair(base, new)))
    assert {"Syncs came 50.0 µs –", "Logits came 0.0 µs 300 MiB"} <= set(lines)
