"""Real frameworks on the CPU, through `capture` and `analyze`. FLOPs and phases are from hand arithmetic."""

import pytest
import torch

import analyze
from analyze.read.reader import read_trace
from tests.builders import linked

QUIET = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
STEPS = 2
CAPTURE = ["-m", "capture", "--start-step", 3, "--steps", STEPS]

LIGHTNING = """
import lightning, torch
from torch import nn

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 16, bias=False), nn.ReLU(), nn.Linear(16, 4, bias=False))
    def training_step(self, batch, number):
        return self.mlp(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = lightning.Trainer(max_steps=6, accumulate_grad_batches=2, gradient_clip_val=1.0, accelerator="cpu", **quiet)
trainer.fit(Task(), torch.utils.data.DataLoader(torch.randn(60, 8), batch_size=5))
"""

TRAINER = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

sizes = dict(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(GPT2Config(**sizes, attn_pdrop=0))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (36, 8))]
arguments = TrainingArguments(
    "out", max_steps=6, per_device_train_batch_size=3, gradient_accumulation_steps=2, bf16=True, use_cpu=True,
    report_to=[], save_strategy="no", disable_tqdm=True,
)
Trainer(model, arguments, train_dataset=rows).train()
"""

TENSOR_PARALLEL = """
import atexit, os, torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.ReLU(), nn.Linear(16, 4, bias=False))
parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
optimizer = torch.optim.SGD(model.parameters())
for _ in range(6):
    model(torch.ones(5, 8)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
torch.distributed.barrier()
# The mesh keeps gloo's threads alive, and torch aborts if one of them frees a tensor while Python shuts down.
atexit.register(os._exit, 0)
"""

OWN_LOOP = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False))
optimizer = torch.optim.{optimizer}(model.parameters())
for _ in range(6):
    batch = torch.ones(5, 8, requires_grad={penalty})
    loss = model(batch).sum()
    if {penalty}:
        loss = torch.autograd.grad(loss, batch, create_graph=True)[0].square().sum()
    loss.backward()
    optimizer.step()
"""

# The two products of the small model above, on 5 rows. The first has no gradient for its input.
FIRST, SECOND = 2 * 5 * 8 * 16, 2 * 5 * 16 * 4
ONE_PASS = 2 * FIRST + 3 * SECOND


@pytest.fixture
def recorded(tmp_path, python):
    def record(script, *launcher):
        (tmp_path / "job.py").write_text(script)
        python(*launcher, *CAPTURE, "job.py", **QUIET)
        result = analyze.load(tmp_path / "traces")
        assert result.summary["steps"] == STEPS
        assert [warning["code"] for warning in result.warnings] == ["no_gpu_events"]
        return result

    return record


def calls_per_step(result, folder, op):
    """By phase."""
    tables = linked(next(folder.glob("traces/*.gz")))
    calls = tables.ops.filter(tables.name() == op)["phase"].value_counts()
    return {phase: count / result.summary["steps"] for phase, count in calls.rows()}


def settings_and_functions(folder):
    trace = read_trace(next(folder.glob("traces/*.gz")))
    names = trace.lines.select(trace.name()).to_series()
    return trace.header.settings, {(name.partition(":")[0], name.partition(" in ")[2]) for name in names}


def test_lightning(recorded, tmp_path):
    pytest.importorskip("lightning")
    result = recorded(LIGHTNING)
    assert result.summary["model_flops"] == STEPS * 2 * ONE_PASS
    assert calls_per_step(result, tmp_path, "aten::mm") == {"forward": 2 * 2, "backward": 2 * 3}
    assert calls_per_step(result, tmp_path, "aten::lerp_") == {"optimizer": 2}  # one for each weight
    assert calls_per_step(result, tmp_path, "aten::linalg_vector_norm").keys() == {"other"}
    settings, functions = settings_and_functions(tmp_path)
    assert (settings.frameworks, [loader.batch_size for loader in settings.loaders]) == (["lightning"], [5])
    assert functions == {("job.py", "<module>"), ("job.py", "training_step")}


def test_the_hugging_face_trainer_under_autocast(recorded, tmp_path):
    pytest.importorskip("transformers")
    result = recorded(TRAINER)
    sequences, length, width, layers = 2 * 3, 8, 16, 2
    weights = layers * 12 * width**2 + width * 50
    assert result.summary["gemm_flops"] == STEPS * 6 * sequences * length * weights
    assert result.summary["attention_flops"] == STEPS * 12 * layers * sequences * length**2 * width  # as in PaLM
    assert (result.summary["layers"], result.summary["recompute_flops"]) == (layers, 0)
    products = 4 * layers + 1
    assert calls_per_step(result, tmp_path, "aten::mm") == {"forward": 2, "backward": 2 * 2 * products}
    settings, functions = settings_and_functions(tmp_path)
    assert (settings.frameworks, [loader.batch_size for loader in settings.loaders]) == (["trainer", "accelerate"], [3])
    assert functions == {("job.py", "<module>")}


def test_tensor_parallel_counts_this_ranks_half(recorded, tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    result = recorded(TENSOR_PARALLEL, *torchrun)
    assert result.summary["model_flops"] == STEPS * ONE_PASS / 2
    assert calls_per_step(result, tmp_path, "aten::mm").keys() == {"forward", "backward"}


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs a newer torch")
def test_muon(recorded):
    summary = recorded(OWN_LOOP.format(optimizer="Muon", penalty=False)).summary
    # Five Newton-Schulz rounds on each weight X, with its shorter side first: A = X Xᵀ, then A A, then one with X.
    rounds = 5 * sum(2 * short**2 * (2 * long + short) for short, long in [(8, 16), (4, 16)])
    assert (summary["model_flops"], summary["gemm_flops"]) == (STEPS * ONE_PASS, STEPS * (ONE_PASS + rounds))


def test_a_gradient_penalty(recorded, tmp_path):
    result = recorded(OWN_LOOP.format(optimizer="SGD", penalty=True))
    # The input's gradient takes one product for each weight. The second pass goes back through those, where the
    # loss's own gradient needs none, and through the first layer, on which tanh's slope depends.
    assert calls_per_step(result, tmp_path, "aten::mm") == {"forward": 2, "backward": 2 + 3 + 2}
    assert result.summary["model_flops"] == STEPS * (6 * FIRST + 3 * SECOND)
    assert result.summary["recompute_flops"] == 0
