"""The third five jobs. Each docstring gives the answer."""

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import ElectraConfig, ElectraModel

from .common import (
    DEVICE,
    PERIOD,
    Residual,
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


def pruned_mlp(fixed: bool) -> Step:
    """Every fourth step finds the pruning threshold by kthvalue over all weights, a kernel of one thread block.

    Fix: take it from a sample of the weights.
    """
    with DEVICE:
        model = nn.Sequential(nn.Linear(256, 1024), *(mlp_block(1024) for _ in range(4)), nn.Linear(1024, 16))
    optimizer = adamw(model)
    rows, labels = pinned(torch.randn(65536, 256, dtype=torch.bfloat16)), pinned(torch.randint(16, (65536,)))
    weights = [module.weight.detach() for module in model.modules() if isinstance(module, nn.Linear)]

    def step(number: int) -> None:
        with autocast():
            loss = F.cross_entropy(model(upload(rows)), upload(labels))
        update(optimizer, loss)
        if number % PERIOD == 0:
            magnitudes = torch.cat([weight.flatten() for weight in weights]).abs()
            if fixed:
                magnitudes = magnitudes[::499]
            threshold = magnitudes.kthvalue(len(magnitudes) // 5).values  # planted
            for weight in weights:
                weight.mul_(weight.abs() > threshold)

    return Step(step, model)


def denoiser(fixed: bool) -> Step:
    """The diffusion noise is drawn on the CPU and then copied to the GPU.

    Fix: draw it on the GPU.
    """
    with DEVICE:
        model = nn.Sequential(
            nn.Conv2d(3, 384, 8, 8),
            *(Residual(conv_block(384, 384), conv_block(384, 384)) for _ in range(5)),
            nn.ConvTranspose2d(384, 3, 8, 8),
        ).to(memory_format=torch.channels_last)
    optimizer = adamw(model)
    batch = pinned_images(96, 256)

    def step(number: int) -> None:
        images = upload_images(batch)
        if fixed:  # noqa: SIM108
            noise = torch.randn(images.shape, device=DEVICE)
        else:
            noise = torch.randn(images.shape).to(DEVICE)  # planted
        level = torch.rand(len(images), 1, 1, 1, device=DEVICE)
        with autocast():
            loss = F.mse_loss(model(images * (1 - level) + noise * level), noise)
        update(optimizer, loss)

    return Step(step, model)


def electra_retriever(fixed: bool) -> Step:
    """Each query's scores for a million passages are sorted in full, to keep the best ten.

    Fix: topk.
    """
    config = ElectraConfig(embedding_size=768, hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    with DEVICE:
        model = ElectraModel(config).to(torch.bfloat16).eval()
        passages = torch.randn(2**20, 768, dtype=torch.bfloat16)
    queries = pinned(torch.randint(config.vocab_size, (512, 128)))

    @torch.no_grad()
    def step(number: int) -> Tensor:
        scores = model(input_ids=upload(queries)).last_hidden_state[:, 0] @ passages.T
        if fixed:  # noqa: SIM108
            best = scores.topk(10).indices
        else:
            best = scores.argsort(descending=True)[:, :10]  # planted
        return best.cpu()

    return Step(step, model)


def depth_estimator(fixed: bool) -> Step:
    """Deterministic algorithms were left on, so bilinear upsampling runs as indexing, with a sort in its backward.

    Fix: switch them off. This is a global switch, so no line is expected.
    """
    with DEVICE:
        model = nn.Sequential(
            nn.Conv2d(3, 256, 4, 4),
            conv_block(256, 512, stride=2),
            *(conv_block(512, 512) for _ in range(6)),
            conv_block(512, 64),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            conv_block(64, 32),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            nn.Conv2d(32, 1, 3, padding=1),
        ).to(memory_format=torch.channels_last)
    optimizer = adamw(model)
    batch, depths = pinned_images(32, 512), pinned(torch.rand(32, 1, 256, 256))

    def step(number: int) -> None:
        torch.use_deterministic_algorithms(not fixed)  # in the step, as both variants take turns in one process
        with autocast():
            loss = F.l1_loss(model(upload_images(batch)), upload(depths))
        update(optimizer, loss)

    return Step(step, model)


def gmlp(fixed: bool) -> Step:
    """A penalty on the head's spectral norm takes a full SVD in every step, which cuSOLVER iterates with syncs.

    Fix: one power iteration a step.
    """
    with DEVICE:
        model = timm.create_model("gmlp_b16_224", num_classes=1024)
        model.blocks = model.blocks[:8]
        direction = torch.randn(model.head.in_features)
    optimizer = adamw(model)
    batch, labels = pinned_images(128, 224), pinned(torch.randint(1024, (128,)))
    head = nn.init.normal_(model.head.weight, std=0.02)  # timm starts it at zero, where the norm has no gradient

    def step(number: int) -> None:
        with autocast():
            loss = F.cross_entropy(model(upload_images(batch)), upload(labels))
        if fixed:
            with torch.no_grad():
                direction.copy_(F.normalize(head.T @ (head @ direction), dim=0))
            penalty = (head @ direction).norm()
        else:
            penalty = torch.linalg.matrix_norm(head, ord=2)  # planted
        update(optimizer, loss + 0.01 * penalty)

    return Step(step, model)


JOBS = (pruned_mlp, denoiser, electra_retriever, depth_estimator, gmlp)
