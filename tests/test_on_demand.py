"""A request computes and imports what it needs, and no more."""

import gc
import subprocess
import sys
import weakref

import pytest
from polars.testing import assert_frame_equal

import analyze
from analyze.analysis.metrics import collectives, rollups
from analyze.analysis.replay import model
from analyze.report.schema import schemas
from analyze.run.pipeline import TraceSource
from tests.builders import SAMPLES, TraceBuilder

TRAIN = SAMPLES / "train.pt.trace.json.gz"
LIST_MODULES = """
import sys, analyze
analyze.load(sys.argv[1], cache=False).table(sys.argv[2])
print(*sys.modules)
"""


@pytest.fixture
def replays(monkeypatch):
    """The scopes for which the step's graph was built."""
    built, build = [], model.step_graph
    monkeypatch.setattr(model, "step_graph", lambda scope: built.append(scope) or build(scope))
    return built


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "needed"),
    [("facts", set()), ("kernels", set()), ("critical_path", {"replay"}), ("plan", {"replay", "findings"})],
)
def test_a_table_imports_only_the_analyses_that_it_needs(table, needed):
    modules = subprocess.check_output([sys.executable, "-c", LIST_MODULES, TRAIN, table], text=True).split()
    optional = ("replay", "findings", "whatif")
    assert {name for name in optional if f"analyze.analysis.{name}" in modules} == needed


def test_the_step_is_replayed_only_when_asked_and_then_once(replays):
    result = analyze.load(TRAIN, cache=False)
    for name in ("facts", "kernels", "modules", "idle", "budget"):
        result.table(name)
    assert not replays
    assert result.summary["bound"] and result.table("plan").height and result.whatif(gpu={"all": 0.5}).summary["change"]
    assert len(replays) == 1


def test_a_report_for_people_does_not_compute_tables_about_events_that_the_trace_lacks(monkeypatch, tmp_path):
    trace = TraceBuilder()
    trace.run("aten::mm", gpu=5)
    monkeypatch.delattr(collectives, "group_table")
    monkeypatch.delattr(rollups, "module_table")
    assert "aten::mm" in trace.load(tmp_path)._repr_markdown_()


def test_ranks_are_not_replayed(replays):
    assert analyze.ranks(SAMPLES / "ranks").table("ranks").height > 1
    assert not replays


@pytest.mark.parametrize("sample", ["train", "generate_stacks"])
def test_no_table_depends_on_what_was_asked_before(sample):
    forwards, backwards = (analyze.load(SAMPLES / f"{sample}.pt.trace.json.gz", cache=False) for _ in range(2))
    names = list(schemas("trace"))
    expected = {name: forwards.table(name) for name in names}
    for name in reversed(names):
        assert_frame_equal(backwards.table(name), expected[name])


def test_a_dropped_result_frees_its_trace_without_the_garbage_collector():
    result = analyze.load(TRAIN, cache=False)
    result._repr_markdown_()
    linked = weakref.ref(result._source.scope().linked)
    gc.disable()
    try:
        del result
        assert linked() is None
    finally:
        gc.enable()


def test_several_traces_are_in_memory_one_at_a_time(monkeypatch, capsys):
    from analyze.cli.commands import report

    read, traces, alive = TraceSource._read, [], []

    def counting(source):
        alive.append(sum(trace() is not None for trace in traces))
        linked = read(source)
        traces.append(weakref.ref(linked))
        return linked

    monkeypatch.setattr(TraceSource, "_read", counting)
    report.main([*[str(TRAIN)] * 3, "--no-cache", "--format", "csv"], standalone_mode=False)
    assert alive == [0, 0, 0]
    assert len(capsys.readouterr().out.splitlines()) == 4
