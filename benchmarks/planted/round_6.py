"""The sixth five jobs. Each docstring gives the answer."""

import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torchvision.transforms import v2
from transformers import RobertaConfig, RobertaForSequenceClassification, StableLmConfig, StableLmForCausalLM

from .common import (
    DEVICE,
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


def weather_model(fixed: bool) -> Step:
    """An open .npz archive is indexed like a dict, which reads the whole array from the file again for each batch.

    Fix: read the array once.
    """
    hours, variables, size = 768, 8, 32
    with DEVICE:
        model = nn.Sequential(
            conv_block(variables, 256), *(conv_block(256, 256) for _ in range(8)), nn.Conv2d(256, variables, 1)
        ).to(memory_format=torch.channels_last)
    optimizer = adamw(model)
    generator = np.random.default_rng(0)
    path = Path(tempfile.mkdtemp()) / "reanalysis.npz"
    np.savez(path, fields=generator.random((hours, 128, 128, variables), np.float32).astype(np.float16))
    archive = dict(np.load(path)) if fixed else np.load(path)

    def step(number: int) -> None:
        drawn = generator.integers(hours - 1, size=size)
        fields = archive["fields"]  # planted
        now, later = (upload(pinned(torch.from_numpy(fields[drawn + lead]))).permute(0, 3, 1, 2) for lead in (0, 1))
        with autocast():
            loss = F.mse_loss(model(now), later)
        update(optimizer, loss)

    return Step(step, model)


def stablelm(fixed: bool) -> Step:
    """The loss takes logits transposed to batch × vocabulary × time, so they are copied and the softmax is strided.

    Fix: flatten batch and time, which leaves the vocabulary last.
    """
    config = StableLmConfig(
        vocab_size=50304,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=4,
        num_attention_heads=16,
        num_key_value_heads=16,
        use_cache=False,
    )
    with DEVICE:
        model = StableLmForCausalLM(config)
    optimizer = adamw(model)
    batch = pinned(torch.randint(config.vocab_size, (8, 1025)))

    def step(number: int) -> None:
        tokens = upload(batch)
        with autocast():
            logits = model(input_ids=tokens[:, :-1]).logits
            if fixed:
                loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            else:
                loss = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])  # planted
        update(optimizer, loss)

    return Step(step, model)


def wide_resnet(fixed: bool) -> Step:
    """Images are augmented on the GPU one at a time, with a score of tiny kernels for each.

    Fix: draw each image's factors as a tensor, and augment the whole batch at once.
    """
    with DEVICE:
        model = torchvision.models.wide_resnet50_2(num_classes=1024).to(memory_format=torch.channels_last)
        luma = torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)
    optimizer = adamw(model)
    batch, labels = pinned_images(288, 128), pinned(torch.randint(1024, (288,)))
    augment = v2.Compose([v2.RandomHorizontalFlip(), v2.ColorJitter(0.4, 0.4, 0.4)])

    def augment_batch(images: Tensor) -> Tensor:
        draws = torch.rand(4, len(images), 1, 1, 1, device=DEVICE)
        brightness, contrast, saturation = 0.6 + 0.8 * draws[1:]
        images = (torch.where(draws[0] < 0.5, images.flip(3), images) * brightness).clamp(0, 1)
        images = (images * luma).sum(1, keepdim=True).mean((2, 3), keepdim=True).lerp(images, contrast).clamp(0, 1)
        return (images * luma).sum(1, keepdim=True).lerp(images, saturation).clamp(0, 1)

    def step(number: int) -> None:
        images = upload_images(batch)
        images = augment_batch(images) if fixed else torch.stack([augment(image) for image in images])  # planted
        with autocast():
            loss = F.cross_entropy(model(images.contiguous(memory_format=torch.channels_last)), upload(labels))
        update(optimizer, loss)

    return Step(step, model)


def roberta_classifier(fixed: bool) -> Step:
    """The moving average of the weights is kept on the CPU, so each step copies every weight there and blends it.

    Fix: keep the average on the GPU.
    """
    config = RobertaConfig(vocab_size=50265, max_position_embeddings=514, num_labels=8)
    with DEVICE:
        model = RobertaForSequenceClassification(config)
    optimizer = adamw(model)
    batch, labels = pinned(torch.randint(4, config.vocab_size, (64, 512))), pinned(torch.randint(8, (64,)))
    weights = [parameter.detach() for parameter in model.parameters()]
    averages = [weight.to(DEVICE if fixed else "cpu", copy=True) for weight in weights]

    def step(number: int) -> None:
        with autocast():
            loss = F.cross_entropy(model(input_ids=upload(batch)).logits, upload(labels))
        update(optimizer, loss)
        for average, weight in zip(averages, weights, strict=True):
            average.lerp_(weight.to(average.device), 1e-3)  # planted

    return Step(step, model)


def deit(fixed: bool) -> Step:
    """A hand-written Muon optimizer runs its Newton-Schulz products in float32, which leaves the tensor cores idle.

    Fix: run them in bfloat16.
    """
    with DEVICE:
        model = timm.create_model("deit_base_patch16_224", num_classes=1024)
    layers = ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")
    groups = [[block.get_submodule(layer).weight for block in model.blocks] for layer in layers]
    momenta = [torch.zeros_like(torch.stack(group)) for group in groups]
    matrices = {weight for group in groups for weight in group}
    optimizer = adamw(nn.ParameterList(parameter for parameter in model.parameters() if parameter not in matrices))
    batch, labels = pinned_images(144, 224), pinned(torch.randint(1024, (144,)))

    def orthogonalize(momentum: Tensor) -> Tensor:
        tall = momentum.size(1) > momentum.size(2)
        x = (momentum.mT if tall else momentum).to(torch.bfloat16 if fixed else torch.float32)
        x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
        for _ in range(5):
            gram = x @ x.mT  # planted
            polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)  # planted
            x = torch.baddbmm(x, polynomial, x, beta=3.4445)  # planted
        return x.mT if tall else x

    def step(number: int) -> None:
        with autocast():
            loss = F.cross_entropy(model(upload_images(batch)), upload(labels))
        update(optimizer, loss)
        with torch.no_grad():
            for group, momentum in zip(groups, momenta, strict=True):
                momentum.lerp_(torch.stack([weight.grad for weight in group]), 0.05)
                for weight, direction in zip(group, orthogonalize(momentum), strict=True):
                    weight.sub_(direction, alpha=1e-3)
                    weight.grad = None

    return Step(step, model)


JOBS = (weather_model, stablelm, wide_resnet, roberta_classifier, deit)
