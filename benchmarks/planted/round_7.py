"""The seventh five jobs. Each docstring gives the answer."""

import tempfile
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms
from transformers import (
    BertConfig,
    BertForTokenClassification,
    GPT2Config,
    GPT2LMHeadModel,
    WhisperConfig,
    WhisperForConditionalGeneration,
)

from .common import DEVICE, PERIOD, Step, adamw, autocast, pinned, pinned_images, update, upload, upload_images


def entity_tagger(fixed: bool) -> Step:
    """Each step ends with empty_cache(), so the activations' memory goes back to the driver and is allocated again.

    Fix: drop the call.
    """
    config = BertConfig(
        hidden_size=1024, intermediate_size=4096, num_hidden_layers=24, num_attention_heads=16, num_labels=16
    )
    with DEVICE:
        model = BertForTokenClassification(config)
    optimizer = adamw(model)
    batch, labels = pinned(torch.randint(config.vocab_size, (32, 384))), pinned(torch.randint(16, (32, 384)))

    def step(number: int) -> None:
        with autocast():
            loss = model(input_ids=upload(batch), labels=upload(labels)).loss
        update(optimizer, loss)
        if not fixed:
            torch.cuda.empty_cache()  # planted

    return Step(step, model)


def efficientnet(fixed: bool) -> Step:
    """The model and its images are channels-first, so convolutions transpose their tensors or take slower kernels.

    Fix: channels_last for both.
    """
    layout = torch.channels_last if fixed else torch.contiguous_format
    with DEVICE:
        model = timm.create_model("efficientnet_b0", num_classes=1024).to(memory_format=layout)  # planted
    optimizer = adamw(model)
    batch, labels = pinned_images(320, 224), pinned(torch.randint(1024, (320,)))

    def step(number: int) -> None:
        with autocast():
            logits = model(upload_images(batch).contiguous(memory_format=layout))  # planted
            loss = F.cross_entropy(logits, upload(labels))
        update(optimizer, loss)

    return Step(step, model)


def whisper(fixed: bool) -> Step:
    """Every fourth step saves a checkpoint, and training waits while the weights are downloaded and written.

    Fix: save every thousandth step.
    """
    config = WhisperConfig(
        vocab_size=51904,
        d_model=512,
        encoder_layers=6,
        decoder_layers=6,
        encoder_attention_heads=8,
        decoder_attention_heads=8,
        encoder_ffn_dim=2048,
        decoder_ffn_dim=2048,
        use_cache=False,
    )
    with DEVICE:
        model = WhisperForConditionalGeneration(config)
    optimizer = adamw(model)
    batch, texts = pinned(torch.randn(48, 80, 3000)), pinned(torch.randint(50000, (48, 129)))
    path = Path(tempfile.mkdtemp()) / "latest.pt"
    interval = 1000 if fixed else PERIOD

    def step(number: int) -> None:
        tokens = upload(texts)
        with autocast():
            logits = model(input_features=upload(batch), decoder_input_ids=tokens[:, :-1]).logits
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        update(optimizer, loss)
        if (number + 1) % interval == 0:
            torch.save({"step": number, "model": model.state_dict()}, path)  # planted

    return Step(step, model)


def distilgpt2(fixed: bool) -> Step:
    """The vocabulary has 50,257 tokens, an odd number, so the head's three products take slow unaligned kernels.

    Fix: pad it to 50,304, a multiple of 64.
    """
    vocabulary = 50304 if fixed else 50257  # planted
    config = GPT2Config(vocab_size=vocabulary, n_layer=6, activation_function="gelu_pytorch_tanh", use_cache=False)
    with DEVICE:
        model = GPT2LMHeadModel(config)
    optimizer = adamw(model)
    batch = pinned(torch.randint(50257, (24, 1025)))

    def step(number: int) -> None:
        tokens = upload(batch)
        with autocast():
            logits = model(input_ids=tokens[:, :-1]).logits  # planted
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        update(optimizer, loss)

    return Step(step, model)


def photo_classifier(fixed: bool) -> Step:
    """The DataLoader has no workers, its default, so the training thread decodes and crops every JPEG.

    Fix: num_workers=12.
    """
    classes, size = 16, 64
    folder = Path(tempfile.mkdtemp())
    for label in range(classes):
        (folder / str(label)).mkdir()
        colors = Image.fromarray(torch.randint(256, (96, 128, 3), dtype=torch.uint8).numpy())
        colors.resize((1024, 768), Image.Resampling.BICUBIC).save(folder / str(label) / "photo.jpg", quality=90)
    crop = transforms.Compose([transforms.RandomResizedCrop(224), transforms.PILToTensor()])
    photos = torchvision.datasets.ImageFolder(folder, crop)
    sampler = RandomSampler(photos, replacement=True, num_samples=1000 * size)
    loader = DataLoader(photos, size, sampler=sampler, num_workers=12 if fixed else 0, pin_memory=True)  # planted
    batches = iter(loader)
    with DEVICE:
        model = torchvision.models.vit_l_16(num_classes=classes)
    optimizer = adamw(model)

    def step(number: int) -> None:
        images, labels = next(batches)  # planted
        with autocast():
            loss = F.cross_entropy(model(upload(images) / 255), upload(labels))
        update(optimizer, loss)

    return Step(step, model)


JOBS = (entity_tagger, efficientnet, whisper, distilgpt2, photo_classifier)
