"""A training loop with a DataLoader, autocast and gradient accumulation, traced by a window.

It has three common faults, the costliest first; --tuned fixes them.

    python examples/train.py traces/train
"""

import argparse
from collections.abc import Callable

import torch
from gpt import DEVICE, GPT, ON_GPU, next_token_loss
from torch.utils.data import DataLoader, RandomSampler

import capture

LAYERS, WIDTH, LENGTH, BATCH, VOCABULARY = (6, 1536, 1024, 8, 50257) if ON_GPU else (2, 64, 32, 2, 257)
ACCUMULATION = 2
STEPS = 15


def make_training(tuned: bool = False) -> tuple[GPT, Callable[[], None]]:
    torch.manual_seed(0)
    # Fault 1: an odd vocabulary keeps the head's GEMMs off the fastest kernels.
    vocabulary = VOCABULARY + -VOCABULARY % 64 if tuned else VOCABULARY
    model = GPT(layers=LAYERS, width=WIDTH, vocabulary=vocabulary, length=LENGTH).to(DEVICE)
    # Fault 2: the default AdamW passes over its state several times.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True if tuned else None)
    texts = torch.randint(VOCABULARY, (256, LENGTH + 1))
    sampler = RandomSampler(texts, num_samples=STEPS * ACCUMULATION * BATCH)
    batches = iter(DataLoader(texts, batch_size=BATCH, sampler=sampler, pin_memory=ON_GPU))
    losses = []

    def train_step() -> None:
        for _ in range(ACCUMULATION):
            loss = next_token_loss(model, next(batches).to(DEVICE, non_blocking=True)) / ACCUMULATION
            loss.backward()
            # Fault 3: reading the loss makes the host wait for the GPU.
            losses.append(loss.detach() if tuned else loss.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return model, train_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", help="the folder for the trace")
    parser.add_argument("--tuned", action="store_true")
    args = parser.parse_args()

    model, train_step = make_training(args.tuned)
    label = "train_tuned" if args.tuned else "train"
    tokens = ACCUMULATION * BATCH * LENGTH
    with capture.Window(args.out, model=model, memory=True, label=label, tokens_per_step=tokens) as window:
        for _ in range(STEPS):
            train_step()
            window.step()


if __name__ == "__main__":
    main()
