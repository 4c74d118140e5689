"""The second five jobs. Each docstring gives the answer."""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from transformers import DistilBertConfig, DistilBertModel, OPTConfig, OPTForCausalLM

from .common import (
    DEVICE,
    PERIOD,
    Step,
    adamw,
    autocast,
    mlp_block,
    pinned,
    pinned_images,
    update,
    upload,
    upload_images,
)


def distilbert_embedder(fixed: bool) -> Step:
    """All hidden states are copied to pageable host memory, though only each text's first token is kept.

    Fix: slice on the GPU, then copy.
    """
    with DEVICE:
        model = DistilBertModel(DistilBertConfig()).eval()
    batch = pinned(torch.randint(30522, (256, 256)))

    @torch.no_grad()
    def step(number: int) -> Tensor:
        with autocast():
            hidden = model(input_ids=upload(batch)).last_hidden_state
        if fixed:
            return hidden[:, 0].cpu()
        return hidden.cpu()[:, 0]  # planted

    return Step(step, model)


def dna_tagger(fixed: bool) -> Step:
    """A table of four rows is indexed with every base, so the backward of indexing adds up the duplicates in series.

    Fix: F.embedding.
    """

    class Tagger(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bases = nn.Parameter(torch.randn(4, 512))
            self.blocks = nn.Sequential(*(mlp_block(512) for _ in range(4)))
            self.head = nn.Linear(512, 8)

        def forward(self, sequences: Tensor) -> Tensor:
            if fixed:  # noqa: SIM108
                x = F.embedding(sequences, self.bases)
            else:
                x = self.bases[sequences]  # planted
            return self.head(self.blocks(x))

    with DEVICE:
        model = Tagger()
    optimizer = adamw(model)
    batch, tracks = pinned(torch.randint(4, (32, 4096))), pinned(torch.rand(32, 4096, 8))

    def step(number: int) -> None:
        with autocast():
            loss = F.binary_cross_entropy_with_logits(model(upload(batch)), upload(tracks))
        update(optimizer, loss)

    return Step(step, model)


def forecaster(fixed: bool) -> Step:
    """nn.MultiheadAttention returns its weights by default, which rules out fused attention and writes every score.

    Fix: need_weights=False.
    """
    options = {"need_weights": False} if fixed else {}

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.norm = nn.LayerNorm(768)
            self.attention = nn.MultiheadAttention(768, 12, batch_first=True)
            self.mlp = mlp_block(768)

        def forward(self, x: Tensor) -> Tensor:
            normed = self.norm(x)
            attended, _ = self.attention(normed, normed, normed, **options)  # planted
            return self.mlp(x + attended)

    with DEVICE:
        model = nn.Sequential(nn.Linear(32, 768), *(Block() for _ in range(6)), nn.Linear(768, 32))
    optimizer = adamw(model)
    past, future = pinned(torch.randn(12, 2048, 32)), pinned(torch.randn(12, 2048, 32))

    def step(number: int) -> None:
        with autocast():
            loss = F.mse_loss(model(upload(past)), upload(future))
        update(optimizer, loss)

    return Step(step, model)


def vgg(fixed: bool) -> Step:
    """Every fourth step logs a TensorBoard histogram of four million weights, which NumPy bins on the CPU.

    Fix: log a sample of them.
    """
    with DEVICE:
        model = torchvision.models.vgg16(num_classes=1024).to(memory_format=torch.channels_last)
    optimizer = adamw(model)
    batch, labels = pinned_images(96, 224), pinned(torch.randint(1024, (96,)))
    writer = SummaryWriter(str(Path(tempfile.gettempdir()) / "runs"))

    def step(number: int) -> None:
        with autocast():
            loss = F.cross_entropy(model(upload_images(batch)), upload(labels))
        update(optimizer, loss)
        if number % PERIOD == 0:
            weights = model.classifier[-1].weight
            writer.add_histogram("head", weights[:4] if fixed else weights, number)  # planted

    return Step(step, model)


def opt_generator(fixed: bool) -> Step:
    """A hand-written generation loop has no KV cache, so it runs the whole text again for each new token.

    Fix: keep past_key_values and feed only the last token.
    """
    config = OPTConfig(hidden_size=2048, ffn_dim=8192, num_hidden_layers=4, num_attention_heads=16)
    with DEVICE:
        model = OPTForCausalLM(config).to(torch.bfloat16).eval()
    prompts = pinned(torch.randint(4, config.vocab_size, (128, 256)))

    @torch.no_grad()
    def step(number: int) -> Tensor:
        tokens, cache = upload(prompts), None
        for _ in range(4):
            if fixed:
                unseen = tokens if cache is None else tokens[:, -1:]
                output = model(input_ids=unseen, past_key_values=cache, use_cache=True, logits_to_keep=1)
                cache = output.past_key_values
            else:
                output = model(input_ids=tokens, use_cache=False, logits_to_keep=1)  # planted
            tokens = torch.cat([tokens, output.logits.argmax(-1)], dim=1)
        return tokens.cpu()

    return Step(step, model)


JOBS = (distilbert_embedder, dna_tagger, forecaster, vgg, opt_generator)
