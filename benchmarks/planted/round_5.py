"""The fifth five jobs. Each docstring gives the answer."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from transformers import ASTConfig, ASTForAudioClassification, CohereConfig, CohereForCausalLM

from .common import (
    DEVICE,
    PERIOD,
    Residual,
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


def audio_tagger(fixed: bool) -> Step:
    """Each parameter's gradient is tested for NaN and infinity in a Python condition, with two syncs for each.

    Fix: test the total norm on the GPU, and let the fused optimizer skip the update.
    """
    config = ASTConfig(num_hidden_layers=24, max_length=512, num_labels=128)
    with DEVICE:
        model = ASTForAudioClassification(config)
    optimizer = adamw(model)
    batch, labels = pinned(torch.randn(32, 512, config.num_mel_bins)), pinned(torch.randint(128, (32,)))

    def step(number: int) -> None:
        with autocast():
            loss = F.cross_entropy(model(upload(batch)).logits, upload(labels))
        loss.backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        if fixed:
            optimizer.found_inf = (~nn.utils.get_total_norm(gradients).isfinite()).float()
            optimizer.step()
        elif not any(gradient.isnan().any() or gradient.isinf().any() for gradient in gradients):  # planted
            optimizer.step()
        optimizer.zero_grad()

    return Step(step, model)


def cohere_reranker(fixed: bool) -> Step:
    """The head computes logits over the whole vocabulary at every position, though only the last position is read.

    Fix: logits_to_keep=1.
    """
    config = CohereConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=6,
        num_attention_heads=16,
        num_key_value_heads=16,
        use_cache=False,
    )
    with DEVICE:
        model = CohereForCausalLM(config).to(torch.bfloat16).eval()
    pairs = pinned(torch.randint(4, config.vocab_size, (32, 512)))
    yes, no = 3276, 956
    options = {"logits_to_keep": 1} if fixed else {}

    @torch.no_grad()
    def step(number: int) -> Tensor:
        logits = model(input_ids=upload(pairs), **options).logits[:, -1]  # planted
        return (logits[:, yes] - logits[:, no]).cpu()

    return Step(step, model)


def upscaler(fixed: bool) -> Step:
    """Every fourth step saves a grid of sample outputs as a PNG, which is compressed on the training thread.

    Fix: save a JPEG, which is far quicker to encode.
    """

    def block() -> Residual:
        return Residual(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(True), nn.Conv2d(256, 256, 3, padding=1))

    with DEVICE:
        model = nn.Sequential(
            nn.Conv2d(3, 256, 3, padding=1),
            *(block() for _ in range(6)),
            nn.Conv2d(256, 48, 3, padding=1),
            nn.PixelShuffle(4),
        ).to(memory_format=torch.channels_last)
    optimizer = adamw(model)
    batch = pinned_images(24, 512)
    preview = Path(tempfile.gettempdir()) / ("samples.jpg" if fixed else "samples.png")

    def step(number: int) -> None:
        images = upload_images(batch)
        with autocast():
            restored = model(F.avg_pool2d(images, 4))
            loss = F.l1_loss(restored, images)
        update(optimizer, loss)
        if number % PERIOD == 0:
            torchvision.utils.save_image(restored[:8].float(), preview, nrow=4)  # planted

    return Step(step, model)


def link_predictor(fixed: bool) -> Step:
    """A table of six million entities has a dense gradient, so each step fills and updates all rows to train a few.

    Fix: sparse=True, with SparseAdam.
    """
    entities, relations, links = 6_000_000, 512, 16384
    with DEVICE:
        table = nn.Embedding(entities, 256, sparse=fixed)  # planted
        scorer = nn.Sequential(nn.Linear(512, 1024), *(mlp_block(1024) for _ in range(4)), nn.Linear(1024, relations))
    optimizer = adamw(scorer)
    table_optimizer = torch.optim.SparseAdam(table.parameters(), lr=1e-4) if fixed else adamw(table)  # planted
    ends, labels = pinned(torch.randint(entities, (links, 2))), pinned(torch.randint(relations, (links,)))

    def step(number: int) -> None:
        vectors = table(upload(ends))  # planted
        with autocast():
            loss = F.cross_entropy(scorer(vectors.flatten(1)), upload(labels))
        update(optimizer, loss)
        table_optimizer.step()  # planted
        table_optimizer.zero_grad()

    return Step(step, nn.ModuleDict({"table": table, "scorer": scorer}))


def churn_predictor(fixed: bool) -> Step:
    """Each user's events are found with a boolean mask on a DataFrame, which scans all two million rows for each.

    Fix: group the rows by user once.
    """
    users, length, kinds, size = 4096, 512, 4096, 64
    with DEVICE:
        layers = [
            nn.TransformerEncoderLayer(768, 12, 3072, dropout=0.0, batch_first=True, norm_first=True) for _ in range(6)
        ]
        model = nn.Sequential(nn.Embedding(kinds, 768), *layers, nn.LayerNorm(768), nn.Linear(768, 8))
    optimizer = adamw(model)
    generator = np.random.default_rng(0)
    owners = generator.permutation(users * length) % users
    events = pd.DataFrame({"user": owners, "kind": generator.integers(kinds, size=len(owners))})
    outcomes = torch.randint(8, (users,))
    by_user = {user: group.to_numpy() for user, group in events.groupby("user")["kind"]} if fixed else {}

    def step(number: int) -> None:
        drawn = generator.integers(users, size=size)
        if fixed:
            histories = [by_user[user] for user in drawn]
        else:
            histories = [events[events["user"] == user]["kind"].to_numpy() for user in drawn]  # planted
        batch, labels = pinned(torch.from_numpy(np.stack(histories))), pinned(outcomes[drawn])
        with autocast():
            loss = F.cross_entropy(model(upload(batch)).mean(1), upload(labels))
        update(optimizer, loss)

    return Step(step, model)


JOBS = (audio_tagger, cohere_reranker, upscaler, link_predictor, churn_predictor)
