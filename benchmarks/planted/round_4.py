"""The fourth five jobs. Each docstring gives the answer."""

import logging
from collections.abc import Iterator

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import PhiConfig, PhiForCausalLM

from .common import (
    DEVICE,
    PERIOD,
    Residual,
    Step,
    adamw,
    autocast,
    conv_block,
    pinned,
    pinned_images,
    update,
    upload,
    upload_images,
)

logger = logging.getLogger(__name__)


def go_player(fixed: bool) -> Step:
    """np.random.choice without replacement shuffles all four million rows of the replay buffer to draw one batch.

    Fix: a Generator's choice, which draws only what it needs.
    """
    positions, points = 4_000_000, 9 * 9
    with DEVICE:
        model = nn.Sequential(
            conv_block(16, 256),
            *(Residual(conv_block(256, 256), conv_block(256, 256)) for _ in range(6)),
            nn.Conv2d(256, 1, 1),
            nn.Flatten(),
        ).to(memory_format=torch.channels_last)
        boards = torch.randint(2, (positions, 9, 9, 16), dtype=torch.uint8)
        moves = torch.randint(points, (positions,))
    optimizer = adamw(model)
    generator = np.random.default_rng(0)

    def step(number: int) -> None:
        if fixed:
            drawn = generator.choice(positions, 2048, replace=False)
        else:
            drawn = np.random.choice(positions, 2048, replace=False)  # planted
        rows = upload(pinned(torch.from_numpy(drawn)))
        with autocast():
            loss = F.cross_entropy(model(boards[rows].permute(0, 3, 1, 2).float()), moves[rows])
        update(optimizer, loss)

    return Step(step, model)


def video_classifier(fixed: bool) -> Step:
    """A recurrence indexes one frame at a time, so each frame's backward fills and adds a gradient of the whole clip.

    Fix: unbind the frames once.
    """
    length, clips, width = 32, 32, 256

    class Recurrent(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = nn.Conv2d(3, width, 2, 2)
            self.cell = nn.Conv2d(width, width, 3, padding=1, bias=False)
            self.head = nn.Linear(width, 128)

        def forward(self, images: Tensor) -> Tensor:
            features = self.encoder(images).permute(0, 2, 3, 1).unflatten(0, (length, clips))
            frames = features.unbind() if fixed else features
            state = features.new_zeros(features.shape[1:]).permute(0, 3, 1, 2)
            for time in range(length):
                frame = frames[time]  # planted
                state = torch.tanh(self.cell(state) + frame.permute(0, 3, 1, 2))
            return self.head(state.mean((2, 3)))

    with DEVICE:
        model = Recurrent().to(memory_format=torch.channels_last)
    optimizer = adamw(model)
    batch, labels = pinned_images(length * clips, 96), pinned(torch.randint(128, (clips,)))

    def step(number: int) -> None:
        with autocast():
            loss = F.cross_entropy(model(upload_images(batch)), upload(labels))
        update(optimizer, loss)

    return Step(step, model)


def darknet(fixed: bool) -> Step:
    """An epoch is four steps long, and the DataLoader stops its workers and forks new ones for each epoch.

    Fix: persistent_workers=True.
    """
    size = 192
    with DEVICE:
        model = timm.create_model("darknet53", num_classes=16).to(memory_format=torch.channels_last)
    optimizer = adamw(model)
    photos = torch.randint(256, (PERIOD * size, 224, 224, 3), dtype=torch.uint8)
    dataset = TensorDataset(photos, torch.randint(16, (len(photos),)))
    options = {"persistent_workers": True} if fixed else {}
    loader = DataLoader(dataset, size, shuffle=True, num_workers=4, pin_memory=True, **options)  # planted

    def epochs() -> Iterator[list[Tensor]]:
        while True:
            yield from loader  # planted

    batches = epochs()

    def step(number: int) -> None:
        batch, labels = next(batches)  # planted
        with autocast():
            loss = F.cross_entropy(model(upload_images(batch)), upload(labels))
        update(optimizer, loss)

    return Step(step, model)


def phi(fixed: bool) -> Step:
    """A debug message that is never shown formats each layer's output in an f-string, with a sync for each number.

    Fix: pass the tensor as an argument, which logging formats only if the level is on.
    """
    config = PhiConfig(
        vocab_size=8192,
        hidden_size=1024,
        intermediate_size=4096,
        num_hidden_layers=12,
        num_attention_heads=16,
        use_cache=False,
    )
    with DEVICE:
        model = PhiForCausalLM(config)
    optimizer = adamw(model)
    batch = pinned(torch.randint(config.vocab_size, (16, 1024)))

    def report(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if fixed:
            logger.debug("MLP output: %s", output)
        else:
            logger.debug(f"MLP output: {output}")  # planted

    for layer in model.model.layers:
        layer.mlp.register_forward_hook(report)

    def step(number: int) -> None:
        tokens = upload(batch)
        with autocast():
            loss = model(input_ids=tokens, labels=tokens).loss
        update(optimizer, loss)

    return Step(step, model)


def convnext_probe(fixed: bool) -> Step:
    """Only the head is in the optimizer, but the backbone still requires gradients, so its backward runs for nothing.

    Fix: requires_grad_(False) on the backbone.
    """
    with DEVICE:
        backbone = timm.create_model("convnext_base", num_classes=0).to(memory_format=torch.channels_last).eval()
        head = nn.Linear(backbone.num_features, 128)
    if fixed:
        backbone.requires_grad_(False)
    optimizer = adamw(head)  # planted
    batch, labels = pinned_images(128, 224), pinned(torch.randint(128, (128,)))

    def step(number: int) -> None:
        with autocast():
            features = backbone(upload_images(batch))  # planted
            loss = F.cross_entropy(head(features), upload(labels))
        update(optimizer, loss)

    return Step(step, nn.ModuleDict({"backbone": backbone, "head": head}))


JOBS = (go_player, video_classifier, darknet, phi, convnext_probe)
