"""Sliding-window attention over packed documents: with a dense mask, and as variable-length flash attention
run eagerly, compiled and as CUDA graphs. Flash attention needs a GPU; without one, the masked form is compiled.

    python examples/attention.py traces/attention
"""

import argparse
import itertools

import torch
import torch.nn.functional as F
from gpt import DEVICE, HEAD_SIZE, ON_GPU
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

import capture

LAYERS, WIDTH, WINDOW, DOCUMENTS = (4, 1024, 256, (1536, 1024, 896, 512, 128)) if ON_GPU else (2, 64, 8, (20, 12))
TOKENS = sum(DOCUMENTS)
VARIANTS = ["masked", "eager", "compiled", "cuda_graphs"] if ON_GPU else ["masked", "compiled"]


class WindowedAttention(nn.Module):
    def __init__(self, *, flash: bool) -> None:
        super().__init__()
        self.flash = flash
        self.norm = nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.register_buffer("starts", torch.tensor([0, *itertools.accumulate(DOCUMENTS)], dtype=torch.int32))
        if not flash:
            same_document = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in DOCUMENTS))
            self.register_buffer("mask", same_document.tril().triu(-WINDOW))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_SIZE)).unbind(1)
        q, k = F.rms_norm(q, (HEAD_SIZE,)), F.rms_norm(k, (HEAD_SIZE,))
        if self.flash:
            longest = max(DOCUMENTS)
            mixed = varlen_attn(q, k, v, self.starts, self.starts, longest, longest, window_size=(WINDOW, 0))
        else:
            heads_first = (part.transpose(0, 1)[None] for part in (q, k, v))
            mixed = F.scaled_dot_product_attention(*heads_first, attn_mask=self.mask)[0].transpose(0, 1)
        return x + self.out(mixed.flatten(1))


def make_case(name: str) -> capture.Case:
    variant = name.removeprefix("attention_")
    dtype = torch.bfloat16 if ON_GPU else torch.float32
    model = nn.Sequential(*(WindowedAttention(flash=ON_GPU and variant != "masked") for _ in range(LAYERS)))
    model.to(DEVICE, dtype)
    if variant in ("compiled", "cuda_graphs"):
        model = torch.compile(model, mode="reduce-overhead" if variant == "cuda_graphs" else None)
    x = torch.randn(TOKENS, WIDTH, device=DEVICE, dtype=dtype, requires_grad=True)
    upstream = torch.randn_like(x) * 0.1

    # capture calls torch.compiler.cudagraph_mark_step_begin() before each step.
    def step() -> Tensor:
        output = model(x)
        output.backward(upstream)
        return output

    return capture.Case(step, model=model, inputs=[x], tokens_per_step=TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", help="the folder for the traces")
    names = [f"attention_{variant}" for variant in VARIANTS]
    out = parser.parse_args().out

    capture.check_variants(make_case, names, rtol=2e-2, atol=4e-2)  # bf16 keeps two to three digits
    capture.sweep(make_case, names, out, repeats=20, calls=2)


if __name__ == "__main__":
    main()
