"""A diff sees which actions were taken, and holds their prediction against the new trace."""

import json
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace

import pytest

import analyze
from analyze.run import cache
from analyze.run.pipeline import TraceSource
from tests.builders import A100, BF16, SAMPLES
from tests.findings.loop import FETCH, Loop

LAYERS, LENGTH, GEMM_US = 4, 128, 1000
KERNELS = {"fp32": "ampere_sgemm_128x64_nn", "tf32": "sm80_xmma_gemm_f32f32_tf32f32_f32_nn", "bf16": "gemm_bf16"}


@dataclass(frozen=True)
class Job:
    """An embedding, a convolution, four layers and a head. Each product takes 1 ms at a batch of 8."""

    precision: str = "fp32"
    weights: str = "float"
    optimizer: str = "AdamW"
    fused: bool = False
    attention: str = "eager"
    channels_last: bool = False
    compiled: bool = False
    graphs: bool = False
    reruns: int = 0
    batch: int = 8
    passes: int = 1
    length: int = LENGTH
    chunks: int = 1
    width: int = 256
    classes: int = 5003
    loading_us: int = 0
    measured_us: float | None = None
    gpu: str = A100["name"]

    def trace(self):
        loop = Loop(A100 | {"name": self.gpu})
        if self.measured_us:
            loop.header["kinetoscope"] = {"format": 1, "unprofiled_step_us": self.measured_us}
        for _ in range(3):
            with loop.one_step():
                if self.loading_us:
                    loop.during(FETCH, self.loading_us)
                for _ in range(self.passes):
                    self._pass(loop)
                with loop.inside(f"Optimizer.step#{self.optimizer}.step"):
                    kernel = "FusedAdamMathFunctor" if self.fused else "BinaryOpListAlphaFunctor"
                    loop.launch("aten::_foreach_add_", f"multi_tensor_apply_kernel<{kernel}>", 100)
        return loop

    def _product(self, loop, outputs, chunks=1, is_numbered=True):
        rows, time = [self.batch, self.length // chunks], GEMM_US * self.batch / 8 / chunks
        dtype, call = BF16 if self.precision == "bf16" else "float", "cudaGraphLaunch" if self.graphs else None
        loop._sequence += 1
        with loop.in_op("aten::linear", dims=[[*rows, self.width], [outputs, self.width]], dtype=self.weights):
            dims, number = [[rows[0] * rows[1], self.width], [self.width, outputs]], loop._sequence
            options = {"dims": dims, "dtype": dtype, "seq": number if is_numbered else None, "call": call}
            loop.launch("aten::mm", KERNELS[self.precision], time, **options)
        return number

    def _pass(self, loop):
        made = []
        with ExitStack() as stack:
            if self.compiled:
                stack.enter_context(loop.in_op("Torch-Compiled Region: 0/0"))
            loop.op("aten::embedding", loop.now, 1, dims=[[self.classes, self.width], [self.batch, self.length]])
            loop.events[-1]["args"]["Input type"] = [self.weights, "long int"]
            loop.pause(2)
            with loop.in_op("aten::convolution", dims=[[self.batch, 3, 8, 8], [8, 3, 3, 3]], dtype=self.weights):
                if not self.channels_last:
                    loop.launch(None, "cudnn::nchwToNhwcKernel")
                loop.launch(None, "sm80_xmma_fprop_implicit_gemm_nhwc")
            for layer in range(LAYERS):
                with loop.inside(f"module/layer/layers.{layer}"):
                    made.append((layer, self._product(loop, self.width)))
                    self._attention(loop)
            made += [(None, self._product(loop, self.classes, self.chunks)) for _ in range(self.chunks)]
        for layer, number in reversed(made):
            with loop.in_node("MmBackward0", number), ExitStack() as stack:
                if self.compiled:
                    stack.enter_context(loop.in_op("Torch-Compiled Region: 0/0"))
                if layer is not None and layer < self.reruns:
                    with loop.inside(f"module/layer/layers.{layer}"):
                        self._product(loop, self.width)
                share = self.chunks if layer is None else 1
                dims = [[self.batch * self.length // share, self.width], [self.width, self.width]]
                call, dtype = "cudaGraphLaunch" if self.graphs else None, BF16 if self.precision == "bf16" else "float"
                time = GEMM_US * self.batch / 8 / share
                loop.launch("aten::mm", KERNELS[self.precision], time, dims=dims, dtype=dtype, call=call)

    def _attention(self, loop):
        op = {"eager": "aten::_softmax", "math": "aten::_scaled_dot_product_attention_math"}.get(self.attention)
        loop.launch(op or "aten::_flash_attention_forward", "softmax_warp_forward" if op else "flash_fwd_kernel")


PLAIN = Job()


@pytest.fixture
def diff(tmp_path):
    def compare(base=PLAIN, **changes):
        compare.base = base.trace().load(tmp_path, "base.json")
        return analyze.diff(compare.base, replace(base, **changes).trace().load(tmp_path, "new.json"))

    return compare


def seen(result):
    return dict(result.table("actions").select("action", "status").rows())


@pytest.mark.parametrize(
    ("change", "action"),
    [
        ({"precision": "bf16"}, "autocast"),
        ({"precision": "tf32"}, "tf32"),
        ({"fused": True}, "fused_optimizer"),
        ({"attention": "flash"}, "sdpa"),
        ({"channels_last": True}, "channels_last"),
        ({"compiled": True}, "compile"),
        ({"graphs": True}, "cuda_graphs"),
        ({"chunks": 4}, "chunked_loss"),
        ({"classes": 5056}, "pad_dimensions"),
    ],
)
def test_a_switch_is_seen_both_ways_and_predicted_one_way(diff, change, action):
    taken = diff(**change)
    assert seen(taken) == {action: "taken"}
    assert taken.summary["actions"] == f"--apply {action}"
    asked = diff.base.whatif(apply=action).summary
    for key in ("predicted_step_us", "predicted_low_us", "predicted_high_us", "predicted_gpu_us"):
        assert taken.summary[key] == asked[key] > 0

    undone = diff(Job(**change), **{name: getattr(PLAIN, name) for name in change})
    assert seen(undone) == {action: "undone"}
    assert (undone.summary["actions"], undone.summary["predicted_step_us"]) == (None, None)
    assert f"There is no prediction: whatif cannot take {action} away." in undone._report.verdict


@pytest.mark.parametrize(
    ("before", "after", "action"),
    [(0, 4, "checkpointing"), (1, 3, "checkpointing=2"), (4, 0, "no_checkpointing"), (4, 3, "no_checkpointing=1")],
)
def test_checkpointing_by_layers(diff, before, after, action):
    result = diff(Job(reruns=before), reruns=after)
    assert seen(result) == {action: "taken"}
    assert result.summary["predicted_step_us"] == pytest.approx((10 + after) * GEMM_US + 100, rel=0.02)


def test_the_prediction_stands_beside_the_measurement_in_every_format(diff, tmp_path, run_analyze):
    result = diff(Job(measured_us=10_150), batch=16, measured_us=22_000)
    summary = result.summary
    assert summary["actions"] == "--apply batch_factor=2"
    assert summary["predicted_step_us"] == diff.base.whatif(apply="batch_factor=2").summary["predicted_step_us"]
    assert (summary["measured_step_us"], summary["is_measured_step_estimated"]) == (22_000, False)
    assert summary["prediction_change"] == pytest.approx(22_000 / summary["predicted_step_us"] - 1)
    assert summary["measured_gpu_us"] == 20 * GEMM_US + 100 + 6 * 5
    paths = tmp_path / "base.json", tmp_path / "new.json"
    result.save(tmp_path / "diff.html")
    for text in (run_analyze("diff", *paths).stdout, result._repr_markdown_(), (tmp_path / "diff.html").read_text()):
        assert "Predicted step" in text
        assert "measured 22.0 ms" in text
    assert json.loads(run_analyze("diff", *paths, "--format", "json").stdout)["summary"] == summary


@pytest.mark.parametrize(("batch", "passes", "factor"), [(16, 1, "2"), (4, 4, "0.5")])
def test_accumulation_traded_for_the_batch(diff, batch, passes, factor):
    summary = diff(Job(passes=2), batch=batch, passes=passes).summary
    assert (summary["actions"], summary["no_prediction_reason"]) == (f"--apply micro_batch_factor={factor}", None)


def test_a_step_that_was_not_timed_is_called_an_estimate(diff):
    result = diff(batch=16)
    assert result.summary["is_measured_step_estimated"]
    assert "an estimated" in result._report.verdict


def test_the_cache_answers_without_the_traces(diff, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SMALLEST_PLAIN_BYTES", 0)
    first = diff(Job(loading_us=5000), precision="bf16", classes=5056, loading_us=0).summary
    monkeypatch.delattr(TraceSource, "scope")
    assert analyze.diff(tmp_path / "base.json", tmp_path / "new.json").summary == first
    assert first["actions"] == "--apply autocast --apply pad_dimensions --fix dataloader"


def test_a_rerun_shows_nothing(diff):
    result = diff(Job(precision="bf16", reruns=2, loading_us=5000))
    assert seen(result) == {}
    assert [result.summary[key] for key in ("actions", "predicted_step_us", "no_prediction_reason")] == [None] * 3


def test_a_diff_with_no_action_does_not_load_whatif():
    script = "import sys, analyze; analyze.diff(sys.argv[1], sys.argv[1]).summary; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, SAMPLES / "padded.pt.trace.json.gz"], text=True)
    assert "analyze.analysis.compare.taken.habits" in modules
    assert "analyze.analysis.whatif.report" not in modules


@pytest.mark.parametrize("other", [{"width": 512}, {"classes": 9000}, {"length": 4 * LENGTH}])
def test_another_model_gets_nothing(diff, other):
    assert seen(diff(precision="bf16", fused=True, **other)) == {}


def test_the_compiler_chooses_layouts_and_attention_itself(diff):
    assert seen(diff(Job(attention="flash"), compiled=True, channels_last=True, attention="eager")) == {
        "compile": "taken"
    }


def test_autocast_lets_sdpa_take_a_fused_kernel(diff):
    assert seen(diff(Job(attention="math"), precision="bf16", attention="flash")) == {"autocast": "taken"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"precision": "bf16", "weights": BF16}, "cannot change the weights' type"),
        ({"optimizer": "SGD", "batch": 16}, "cannot change the optimizer"),
        ({"batch": 16, "gpu": "NVIDIA H200"}, "different GPUs"),
        ({"batch": 4, "passes": 3}, "cannot change gradient accumulation"),
    ],
)
def test_what_whatif_cannot_follow_leaves_no_prediction(diff, change, reason):
    summary = diff(**change).summary
    assert reason in summary["no_prediction_reason"]
    assert summary["predicted_step_us"] is None


def test_longer_sequences_are_named_beside_the_prediction(diff):
    assert "A step's work changed by +25.0% besides." in diff(batch=16, length=LENGTH * 5 // 4)._report.verdict


@pytest.mark.parametrize(("left_us", "fixed"), [(0, True), (50, True), (4000, False)])
def test_a_finding_that_is_gone_counts_as_fixed(diff, left_us, fixed):
    result = diff(Job(precision="bf16", loading_us=5000), loading_us=left_us)
    assert seen(result) == ({"dataloader": "fixed"} if fixed else {})
    if fixed:
        assert result.summary["actions"] == "--fix dataloader"
        assert result.summary["predicted_step_us"] == pytest.approx(10 * GEMM_US + 100, rel=0.02)


@pytest.mark.parametrize(
    ("base", "new", "actions"),
    [
        ("decoder_eager", "decoder_compiled", "--apply compile"),
        ("decoder_eager", "decoder_reduce_overhead", "--apply compile --apply cuda_graphs"),
        ("attention_compiled", "attention_cuda_graphs", "--apply cuda_graphs"),
        ("moe_loop", "moe_grouped", "--fix expert_loop"),
        ("decoder_eager", "attention_compiled", None),
    ],
)
def test_recorded_changes(base, new, actions):
    assert analyze.diff(*(SAMPLES / f"{name}.pt.trace.json.gz" for name in (base, new))).summary["actions"] == actions


def test_a_peak_is_not_said_to_fall_because_graphs_hide_it(tmp_path):
    sides = []
    for name, graphs, peak in (("eager", False, 8 << 30), ("replayed", True, 2 << 30)):
        trace = Job(graphs=graphs).trace()
        trace.header["kinetoscope"] = {"format": 1, "peak_allocated_bytes": peak}
        sides.append(trace.write(tmp_path / f"{name}.json"))
    summary = analyze.diff(*sides).summary
    assert summary["actions"] == "--apply cuda_graphs"
    assert (summary["peak_verdict"], summary["measured_peak_bytes"]) == (None, None)
    assert analyze.diff(*reversed(sides)).summary["peak_verdict"] is None
