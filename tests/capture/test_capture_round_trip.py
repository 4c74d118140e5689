"""Capture on the CPU, then `analyze`; and `analyze` on the GPU samples against what torch counted live."""

import gzip
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import capture

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES, SAMPLES = ROOT / "examples", ROOT / "sample_traces"
LIVE = json.loads((SAMPLES / "live_figures.json").read_text())
needs_grouped_mm = pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="needs a newer torch")


@pytest.fixture
def example(tmp_path, monkeypatch):
    """Runs an example in this process, since starting torch takes seconds."""
    if torch.cuda.is_available():
        pytest.skip("the examples take their full size on a GPU")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")

    return run


def test_analyze_reads_a_window_with_no_flags(tmp_path, net, x, read, analyze):
    def step():
        net(x).sum().backward()

    with FlopCounterMode(display=False) as counter:
        step()
    path = capture.trace(step, tmp_path, calls=3, model=net, tokens_per_step=3, size=8, metadata={'"': "\\"})
    report = analyze(tmp_path)
    summary = report["summary"]
    assert (summary["steps"], summary["layers"], summary["gemm_flops"]) == (3, 2, 3 * counter.get_total_flops())
    assert (summary["parameters"], summary["tokens_per_step"], summary["size"]) == (576, 3, 8)
    assert summary["unprofiled_step_us"] == pytest.approx(read(path).facts["unprofiled_step_us"])
    assert {"layers.0.mlp", "layers.1.norm", "head"} <= {row["module"] for row in report["tables"]["modules"]}
    assert {warning["code"] for warning in report["warnings"]} <= {"no_gpu_events"}


def test_the_training_example(example, analyze):
    example("train.py", "out")
    summary = analyze("out")["summary"]
    tokens, width, vocabulary = 2 * 2 * 32, 64, 257
    weights = 2 * 12 * width**2 + width * vocabulary
    assert (summary["steps"], summary["layers"], summary["tokens_per_step"]) == (3, 2, tokens)
    assert summary["gemm_flops"] == 3 * 6 * tokens * weights


def test_the_slow_steps_fix_keeps_its_result(example, capsys):
    example("slow_step.py")
    example("slow_step.py", "--fixed")
    slow, fixed = capsys.readouterr().out.splitlines()
    assert slow == fixed


def test_the_chunked_loss_is_the_whole_one(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    script = runpy.run_path(str(EXAMPLES / "out_of_memory.py"))
    arguments = torch.nn.Linear(4, 10), torch.randn(16, 4), torch.randint(10, (16,))
    torch.testing.assert_close(script["chunked_loss"](*arguments), script["head_loss"](*arguments))


@needs_grouped_mm
def test_the_length_sweep_is_ready_for_scaling(example, analyze):
    example("moe.py", "lengths", "out")
    assert [row["size"] for row in analyze("scaling", "out")["tables"]["sizes"]] == [16, 32, 64]


@needs_grouped_mm
@pytest.mark.parametrize(
    ("command", "names"),
    [
        (["moe.py", "experts"], ["moe_grouped", "moe_loop"]),
        (["attention.py"], ["attention_compiled", "attention_masked"]),
    ],
)
def test_the_variant_examples_pass_their_checks(tmp_path, example, read, command, names):
    # Inductor would take a minute on the CPU; test_capture_compiled.py covers compiled models.
    with torch.compiler.set_stance("force_eager"):
        example(*command, "out")
    assert [read(path).facts["label"] for path in sorted(tmp_path.glob("out/*.gz"))] == names


def test_each_rank_under_torchrun_writes_its_trace(tmp_path, python, read, analyze):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    python(*torchrun, "-m", "capture", "--ranks", "all", EXAMPLES / "ddp.py", CUDA_VISIBLE_DEVICES="")
    for rank in (0, 1):
        trace = read(tmp_path / "traces" / f"trace_rank{rank}.pt.trace.json.gz")
        assert (trace.facts["rank"], trace.facts["world_size"], trace.steps) == (rank, 2, [10, 11, 12])
        assert trace.names("module/layer") == ["module/layer/layers.0", "module/layer/layers.1"] * 3
    assert [row["rank"] for row in analyze("ranks", "traces")["tables"]["ranks"]] == [0, 1]


@pytest.mark.parametrize("name", LIVE)
def test_analyze_agrees_with_torchs_live_figures(analyze, name):
    report = analyze(SAMPLES / f"{name}.pt.trace.json.gz")
    summary = report["summary"]
    expected = {key: value * (1 if key.startswith("peak") else summary["steps"]) for key, value in LIVE[name].items()}
    assert {key: summary[key] for key in expected} == expected
    assert report["warnings"] == []


def test_the_samples_are_small_and_hold_no_absolute_path():
    traces = list(SAMPLES.rglob("*.json.gz"))
    assert 0 < sum(path.stat().st_size for path in traces) <= 6_000_000
    assert [path.name for path in traces if re.search(rb'"/\w', gzip.decompress(path.read_bytes()))] == []


def test_recording_samples_without_a_gpu_changes_nothing(tmp_path, example):
    with pytest.raises(SystemExit, match="needs a GPU"):
        example("record_samples.py", "samples")
    assert not list(tmp_path.iterdir())
