"""A finding is numbers, a place and an action, and its cause is declared in one file."""

import sys

import pytest

from analyze.analysis.findings import causes, finding
from analyze.analysis.findings.finding import Place, findings_of
from analyze.analysis.findings.wording import worded
from analyze.model.options import Options
from analyze.run.pipeline import TraceSource
from tests.builders import TraceBuilder, by
from tests.findings import test_rules
from tests.serving import test_advice

OWN_CAUSE = """
from analyze.analysis.findings.actions import Action, Advice
from analyze.analysis.findings.finding import LOOP, ON_GPU, Found, cause
from analyze.analysis.findings.proofs import in_kernels
from analyze.analysis.replay.changes import on_gpu


@cause(PRECEDENCE, "Work is slow", "{launches:kernel} a step take {gpu_ns}[, {place}].", jobs=ON_GPU + LOOP)
def slow_op(work):
    slow = work.launches.filter(op="OP")
    action = Action("drop_it", Advice("Drop all {count}.", count=slow.height), on_gpu(slow, 0, 0))
    return Found(work.load(slow), [in_kernels(slow)], action, slow)
"""


@pytest.fixture
def add_cause(tmp_path, monkeypatch):
    """As if its file lay among the others."""
    folder = tmp_path / "causes"
    folder.mkdir()
    monkeypatch.setattr(causes, "__path__", [*causes.__path__, str(folder)])
    yield lambda op, precedence=1: (folder / "own.py").write_text(
        OWN_CAUSE.replace('"OP"', repr(op)).replace("PRECEDENCE", str(precedence))
    )
    del sys.modules[f"{causes.__name__}.own"]


def found_in(trace, folder):
    return findings_of(TraceSource(trace.write(folder / "trace.json"), Options(), use_cache=False).scope())


def test_one_file_adds_a_cause_with_its_action(tmp_path, add_cause):
    add_cause("aten::cumsum")
    test_rules.healthy(trace := TraceBuilder())
    with trace.inside("module/mlp/scan"):
        for _ in range(2):
            trace.run("aten::cumsum", gpu=3000)
    result = trace.load(tmp_path)
    assert result.table("findings").select("code", "evidence", "fix", "saving_us").rows() == [
        ("slow_op", "2 kernels a step take 6.00 ms, mostly in aten::cumsum of scan.", "Drop all 2.", 6000)
    ]
    assert result.table("findings").select("op", "module", "line").rows() == [("aten::cumsum", "scan", None)]
    assert by(result, "plan", "code", "step_us") == {"slow_op": pytest.approx(4000, rel=0.01)}
    assert result.whatif(fix="slow_op").summary["predicted_step_us"] == pytest.approx(4000, rel=0.01)
    assert "slow_op" not in found_in(test_advice.sync(False), tmp_path)  # it is for loops


@pytest.mark.parametrize(("precedence", "advised"), [(1, "slow_op"), (999, "recompute")])
def test_precedence_decides_between_fixes_that_save_the_same(tmp_path, add_cause, precedence, advised):
    add_cause("aten::cumsum", precedence)
    trace = TraceBuilder()
    trace.node("MmBackward0", 0, 20, seq=1)
    trace.now = 1
    trace.run("aten::cumsum", gpu=3000, seq=9, tid=2)
    trace.now = 20
    test_rules.healthy(trace)
    assert trace.load(tmp_path).table("plan")["code"].to_list() == [advised]


def test_evidence_is_numbers_and_the_place_has_most_of_the_time(tmp_path):
    trace = TraceBuilder()
    for module, gpu in (("body", 2000), ("head", 6000)):
        with trace.inside(f"module/mlp/{module}"):
            trace.run("aten::mm", "cutlass_tensorop_bf16_align1", gpu=gpu, dims=[[4096, 4096], [4096, 6401]])
    found = found_in(trace, tmp_path)["misaligned_gemm"]
    assert (found.evidence["launches"], found.evidence["gpu_ns"]) == (2, 8_000_000)
    assert found.place == Place("aten::mm", "head", None, 6 / 8)


def test_causes_that_advise_the_same_share_an_action(tmp_path):
    loop = TraceBuilder()
    test_rules.launch_bound(loop)
    jobs = [(loop, "launch_bound"), (test_advice.eager_prefill(False), "eager_prefill")]
    assert {found_in(trace, tmp_path)[code].action.name for trace, code in jobs} == {"cuda_graphs"}


def test_a_finding_that_is_not_listed_is_not_worded(tmp_path, monkeypatch):
    test_rules.healthy(trace := TraceBuilder())
    monkeypatch.setattr(finding, "worded", lambda *_: pytest.fail("worded"))
    assert "launch_bound" in found_in(trace, tmp_path)
    assert trace.load(tmp_path).table("findings").is_empty()


@pytest.mark.parametrize(
    ("template", "values", "text"),
    [
        ("{a_ns}, {b_share}, {c_bytes}", {"a_ns": 1500, "b_share": 0.25, "c_bytes": 2048}, "1.5 µs, 25.0%, 2 KiB"),
        ("{a:copy/copies}, {b:call}", {"a": 2.04, "b": 1}, "2 copies, 1 call"),
        ("[{a}one|{b} more|none]", {"a": False, "b": 0}, "0 more"),
        ("x[ {a}][{b}, y] ({c_bytes})", {"a": None, "b": True, "c_bytes": None}, "x, y (unknown)"),
        ("weight[ids] in {op}", {"op": "[{a}|b]"}, "weight[ids] in [{a}|b]"),  # text from a trace stays text
    ],
)
def test_wording(template, values, text):
    assert worded(template, values) == text


def test_a_misspelt_value_is_an_error_and_no_missing_clause():
    with pytest.raises(KeyError):
        worded("[{calls}]", {"call": 1})
