"""Greedy decoding. The script knows nothing of capture, and has no optimizer: a step is a call of the model.

capture --out traces/generate --stacks examples/generate.py
"""

import torch
from gpt import DEVICE, GPT, ON_GPU

LAYERS, WIDTH, VOCABULARY = (4, 768, 32768) if ON_GPU else (2, 64, 256)
PROMPT, NEW_TOKENS = 128, 24


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    model = GPT(layers=LAYERS, width=WIDTH, vocabulary=VOCABULARY, length=PROMPT)
    model.to(DEVICE, torch.bfloat16 if ON_GPU else torch.float32).eval()
    tokens = torch.randint(VOCABULARY, (PROMPT,)).tolist()
    for _ in range(NEW_TOKENS):
        logits = model(torch.tensor([tokens[-PROMPT:]], device=DEVICE))
        tokens.append(logits[0, -1].argmax().item())
    print(tokens[PROMPT:])


if __name__ == "__main__":
    main()
