"""The first five jobs. Each docstring gives the answer."""

import gc

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

from .common import (
    DEVICE,
    PERIOD,
    Step,
    adamw,
    autocast,
    conv_block,
    mlp_block,
    pinned,
    pinned_images,
    update,
    upload,
    upload_images,
)


def vq_autoencoder(fixed: bool) -> Step:
    """Distances to the codebook are taken by broadcasting, which writes a tensor of vectors × codes × width.

    Fix: expand the square, so that one matrix product does the work.
    """
    with DEVICE:
        encoder = nn.Sequential(
            nn.Conv2d(3, 256, 4, 4), *(conv_block(256, 256) for _ in range(4)), nn.Conv2d(256, 64, 2, 2)
        )
        decoder = nn.Sequential(
            nn.ConvTranspose2d(64, 256, 2, 2),
            *(conv_block(256, 256) for _ in range(4)),
            nn.Conv2d(256, 48, 1),
            nn.PixelShuffle(4),
        )
        codebook = nn.Embedding(1024, 64)
    model = nn.ModuleDict({"encoder": encoder, "codebook": codebook, "decoder": decoder})
    optimizer = adamw(model.to(memory_format=torch.channels_last))
    batch = pinned_images(64, 256)

    def step(number: int) -> None:
        images = upload_images(batch)
        with autocast():
            latents = encoder(images).permute(0, 2, 3, 1).float()
        vectors, codes = latents.detach().flatten(0, 2), codebook.weight.detach()
        if fixed:
            distances = torch.addmm(codes.pow(2).sum(1), vectors, codes.T, alpha=-2)
        else:
            distances = (vectors[:, None] - codes[None]).pow(2).sum(-1)  # planted
        quantized = codebook(distances.argmin(1)).view(latents.shape)
        with autocast():
            decoded = decoder((latents + (quantized - latents).detach()).permute(0, 3, 1, 2))
            loss = F.mse_loss(decoded, images) + F.mse_loss(quantized, latents)
        update(optimizer, loss)

    return Step(step, model)


def mixer(fixed: bool) -> Step:
    """Every fourth step runs a full garbage collection, over a heap that holds the data set's index.

    Fix: drop the call.
    """
    with DEVICE:
        model = timm.create_model("mixer_b16_224", num_classes=1024)
    optimizer = adamw(model)
    batch = pinned_images(160, 224)
    index = [{"path": f"train/{row}.jpg", "labels": [row % 1024]} for row in range(200_000)]

    def step(number: int) -> None:
        rows = index[number * len(batch) : (number + 1) * len(batch)]
        labels = upload(pinned(torch.tensor([row["labels"][0] for row in rows])))
        with autocast():
            loss = F.cross_entropy(model(upload_images(batch)), labels)
        update(optimizer, loss)
        if not fixed and number % PERIOD == 0:
            gc.collect()  # planted

    return Step(step, model)


def scene_parser(fixed: bool) -> Step:
    """Accuracy by class is counted in a Python loop, with a boolean index and an item() for each of 256 classes.

    Fix: count all classes with one scatter, and leave the counts on the GPU.
    """
    classes = 256
    with DEVICE:
        model = nn.Sequential(
            nn.Conv2d(3, 256, 4, 4),
            conv_block(256, 512, stride=2),
            *(conv_block(512, 512) for _ in range(6)),
            nn.Conv2d(512, classes, 1),
        ).to(memory_format=torch.channels_last)
        hits = torch.zeros(classes)
    optimizer = adamw(model)
    batch, masks = pinned_images(32, 512), pinned(torch.randint(classes, (32, 64, 64)))
    history = []

    def step(number: int) -> None:
        labels = upload(masks)
        with autocast():
            logits = model(upload_images(batch))
            loss = F.cross_entropy(logits, labels)
        update(optimizer, loss)
        correct = logits.argmax(1) == labels
        if fixed:
            counts = torch.zeros_like(hits).scatter_add_(0, labels.flatten(), correct.flatten().float())
        else:
            counts = [correct[labels == label].sum().item() for label in range(classes)]  # planted
        history.append(counts)

    return Step(step, model)


def neox(fixed: bool) -> Step:
    """The token weights come from NumPy as float64, and the logits are cast to match, so the loss runs in fp64.

    Fix: cast the weights to float32 instead.
    """
    config = GPTNeoXConfig(
        vocab_size=50304,
        hidden_size=768,
        intermediate_size=3072,
        num_hidden_layers=2,
        num_attention_heads=12,
    )
    with DEVICE:
        model = GPTNeoXForCausalLM(config)
    optimizer = adamw(model)
    batch = pinned(torch.randint(config.vocab_size, (16, 1025)))
    weights = torch.from_numpy(np.log(np.arange(config.vocab_size) + 2)).to(DEVICE, torch.float32 if fixed else None)

    def step(number: int) -> None:
        tokens = upload(batch)
        with autocast():
            logits = model(input_ids=tokens[:, :-1]).logits.flatten(0, 1)
        loss = F.cross_entropy(logits.to(weights.dtype), tokens[:, 1:].flatten(), weights)  # planted
        update(optimizer, loss)

    return Step(step, model)


def ecg_classifier(fixed: bool) -> Step:
    """The batch is made by torch.tensor() from a list of NumPy arrays, which reads them one number at a time.

    Fix: np.stack, then torch.from_numpy.
    """
    with DEVICE:
        model = nn.Sequential(nn.Linear(8, 768), *(mlp_block(768) for _ in range(8)), nn.Linear(768, 8))
    optimizer = adamw(model)
    targets = pinned(torch.randint(8, (48,)))
    recordings = list(np.random.default_rng(0).standard_normal((len(targets), 4096, 2), dtype=np.float32))

    def step(number: int) -> None:
        if fixed:  # noqa: SIM108
            signals = torch.from_numpy(np.stack(recordings))
        else:
            signals = torch.tensor(recordings)  # planted
        patches = upload(pinned(signals)).view(len(signals), -1, 8)
        with autocast():
            loss = F.cross_entropy(model(patches).mean(1), upload(targets))
        update(optimizer, loss)

    return Step(step, model)


JOBS = (vq_autoencoder, mixer, scene_parser, neox, ecg_classifier)
