"""A training script that knows nothing of capture. It computes its accuracy on the CPU; --fixed does so on the GPU.

capture examples/slow_step.py [--fixed]
"""

import sys

import torch
import torch.nn.functional as F
from gpt import DEVICE, GPT, ON_GPU

LAYERS, WIDTH, LENGTH, BATCH, VOCABULARY = (3, 2048, 1024, 16, 4096) if ON_GPU else (2, 64, 32, 2, 256)
STEPS = 15


def main(fixed: bool) -> None:
    torch.manual_seed(0)
    model = GPT(layers=LAYERS, width=WIDTH, vocabulary=VOCABULARY, length=LENGTH).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    correct = 0
    for tokens in torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH + 1), device=DEVICE):
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        with torch.autocast(DEVICE, dtype=torch.bfloat16, enabled=ON_GPU):
            logits = model(inputs)
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if fixed:
            correct += (logits.argmax(-1) == targets).sum()
        else:
            correct += (logits.cpu().argmax(-1) == targets.cpu()).sum()
    print(f"accuracy {correct / (STEPS * BATCH * LENGTH):.2%}")


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)
