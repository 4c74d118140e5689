"""A training script that knows nothing of capture, and fits on neither an H100 nor an H200. Its options are ways out.

capture examples/out_of_memory.py [--batch N] [--chunked-loss] [--checkpointing LAYERS]
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from gpt import DEVICE, GPT, ON_GPU
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

LAYERS, WIDTH, LENGTH, BATCH, VOCABULARY = (8, 2048, 2048, 20, 262144) if ON_GPU else (2, 64, 32, 2, 256)
CHUNKS = 8
STEPS = 14


def head_loss(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    logits = head(hidden)
    return F.cross_entropy(logits.float(), targets)


def chunked_loss(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    """The same loss with one chunk's logits alive at a time: backward computes them again. Chunks must be equal."""
    chunks = zip(hidden.chunk(CHUNKS), targets.chunk(CHUNKS), strict=True)
    return sum(checkpoint(head_loss, head, *chunk, use_reentrant=False) for chunk in chunks) / CHUNKS


class LanguageModel(GPT):
    def forward(self, tokens: Tensor, chunked: bool) -> Tensor:
        x = self.embed(tokens[:, :-1]) + self.positions.weight
        for layer in self.layers:
            x = layer(x)
        loss = chunked_loss if chunked else head_loss
        return loss(self.lm_head, self.norm(x).flatten(0, 1), tokens[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--batch", type=int, default=BATCH)
    parser.add_argument("--chunked-loss", action="store_true")
    parser.add_argument("--checkpointing", type=int, default=0, metavar="LAYERS")
    args = parser.parse_args()

    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = LanguageModel(layers=LAYERS, width=WIDTH, vocabulary=VOCABULARY, length=LENGTH)
    for layer in model.layers[: args.checkpointing]:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for tokens in torch.randint(VOCABULARY, (STEPS, args.batch, LENGTH + 1), device=DEVICE):
        with torch.autocast(DEVICE, dtype=torch.bfloat16, enabled=ON_GPU):
            loss = model(tokens, args.chunked_loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
