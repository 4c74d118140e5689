"""People see a step's figures; data formats keep the whole trace's."""

import json

import pytest

import analyze
from analyze.report.per_step import is_sum
from analyze.report.schema import schemas
from tests.compare.jobs import MadeJob
from tests.render.made import as_text, report_of, small_trace


@pytest.mark.parametrize("form", ["text", "md"])
def test_a_table_for_people_is_per_step_and_says_so(small, form):
    text = as_text(report_of(small), form, "kernels")
    assert "Kernels, per step" in text and "300 µs" in text and "600 µs" not in text
    assert "150 µs" in text and "200 µs" in text  # a mean and a maximum are not divided


def test_totals_come_on_request_and_data_formats_always_have_them(run_analyze, tmp_path):
    trace = small_trace().write(tmp_path / "trace.json")
    text = run_analyze(trace, "--table", "kernels", "--totals").stdout
    assert "Kernels, whole trace" in text and "600 µs" in text
    gemm, _ = json.loads(run_analyze(trace, "--table", "kernels", "--format", "json").stdout)
    assert (gemm["launches"], gemm["gpu_us"]) == (4, 600)


def test_no_figure_that_is_per_step_or_per_layer_already_is_divided_again():
    divided = {
        column.name
        for table in schemas("trace").values()
        if table.has_totals
        for column in table.columns
        if is_sum(column)
    }
    assert "gpu_us" in divided
    assert [name for name in divided if "per_" in name or name.startswith(("mean", "max", "min", "peak"))] == []


def test_ranks_are_per_step(run_analyze, tmp_path):
    folder = MadeJob(2).data_parallel(*[[1000, 1000]] * 3).write(tmp_path)
    text = as_text(report_of(analyze.ranks(folder, jobs=1)), "md")
    assert "Ranks, per step" in text and "3.00 ms" not in text and "2.99 ms" not in text
    table = run_analyze("ranks", folder, "-j1", "--table", "ranks", "--format", "md").stdout
    assert "GPU busy, whole trace" in table and "3.29 ms" in table  # 3 × (998 + 100) µs
    assert run_analyze("ranks", folder, "--totals").returncode == 2  # it would change nothing
