"""A short training run of a mixture-of-experts model, as a nightly job would time it.

capture --out traces --tokens-per-step 16384 examples/nightly.py
"""

import torch
from gpt import DEVICE, ON_GPU
from moe import BATCH, EXPERTS, LAYERS, LENGTH, VOCABULARY, WIDTH, chunked_loss
from moe_model import MoEModel

GROUPED_EXPERTS = True
ROWS = 2 * BATCH
STEPS = 30


def main() -> None:
    torch.manual_seed(0)
    model = MoEModel(layers=LAYERS, width=WIDTH, experts=4 * EXPERTS, vocabulary=VOCABULARY, grouped=GROUPED_EXPERTS)
    model.to(DEVICE, torch.bfloat16 if ON_GPU else torch.float32)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)
    for _ in range(STEPS):
        tokens, targets = torch.randint(VOCABULARY, (2, ROWS, LENGTH), device=DEVICE)
        chunked_loss(model, model(tokens, None), targets).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
