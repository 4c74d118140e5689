"""A finding points at rows that exist, and notes speak only of what the trace has."""

import pytest

import analyze
from analyze.render.charts import charts
from tests.builders import SAMPLES, TraceBuilder
from tests.render.made import report_of, small_trace


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.pt.trace.json.gz")), ids=lambda path: path.name)
def test_every_finding_of_a_sample_has_evidence(path):
    report = report_of(analyze.load(path))
    for code, table in report.frame("findings").select("code", "evidence_table").rows():
        pointer = report.pointers[code]
        assert pointer.table == table and 0 < pointer.launch_share <= 1
        assert report.in_steps(table)[pointer.rows_in_steps].select(pointer.columns).height > 0


def test_without_ops_the_evidence_is_kernels(tmp_path):
    trace = TraceBuilder()
    trace.kernel("ampere_sgemm_128x64_nn", 10, 5000, launch=0)
    trace.kernel("add_kernel", 5010, 50, launch=5)
    report = report_of(trace.load(tmp_path))
    pointer = report.pointers["no_tensor_cores"]
    assert report.frame(pointer.table)[pointer.rows]["kernel"].to_list() == ["ampere_sgemm_128x64_nn"]
    assert charts(report)["parts"].note == "Detected from kernel names and their order."
    assert not any("blocked" in figure.detail for figure in report.headline)


def test_the_note_on_flops_leaves_out_attention_that_is_not_there(tmp_path):
    assert report_of(small_trace().load(tmp_path)).notes[0].endswith("FLOPs are from shapes.")
