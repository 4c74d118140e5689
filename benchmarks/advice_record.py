"""Record a step with one fault, and the same step with the finding's advice applied. Needs a CUDA GPU.

PYTHONPATH=.:examples python benchmarks/advice_record.py traces/advice
python -m benchmarks.advice traces/advice
"""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import moe
import torch
import torch.nn.functional as F
from gpt import GPT, HEAD_SIZE, Attention
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

import capture

Step = Callable[[], object]


class SlowTexts(Dataset[Tensor]):
    def __len__(self) -> int:
        return 10**5

    def __getitem__(self, index: int) -> Tensor:
        time.sleep(0.006)
        return torch.randint(1024, (1025,))


def plain_attention(self: Attention, x: Tensor, mask: Tensor | None = None) -> Tensor:
    q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
    scores = (q @ k.transpose(-1, -2) * HEAD_SIZE**-0.5).masked_fill(future, -torch.inf)
    return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def written_out_norm(x: Tensor) -> Tensor:
    wide = x.float()
    centred = wide - wide.mean(-1, keepdim=True)
    return (centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def replayed(step: Step) -> Step:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return lambda: (graph.replay(), step)  # the graph needs the step's tensors alive


def change_layers(model: GPT, code: str, faulty: bool, length: int) -> None:
    for layer in model.layers:
        if code == "unfused_attention" and faulty:
            layer.attn.forward = partial(plain_attention, layer.attn)
        elif code == "attention_mask" and faulty:
            causal = torch.ones(length, length, dtype=torch.bool, device="cuda").tril()
            layer.forward = partial(layer.forward, mask=causal)
        elif code == "recompute" and faulty:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        elif code == "elementwise_chain":
            layer.norm1.forward = layer.norm2.forward = written_out_norm if faulty else torch.compile(written_out_norm)


def build(name: str) -> capture.Case:
    code, _, when = name.partition("-")
    faulty = when == "before"
    if code == "expert_loop":
        return moe.make_case(grouped=not faulty)
    width, batch, length = {"launch_bound": (256, 2, 128), "attention_mask": (1024, 2, 8192)}.get(code, (2048, 8, 1024))
    vocabulary = (50257 if faulty else 50304) if code == "misaligned_gemm" else 16384
    with torch.device("cuda"):
        model = GPT(layers=6, width=width, vocabulary=vocabulary, length=length)
    model.to(torch.float32 if code == "no_tensor_cores" else torch.bfloat16)
    change_layers(model, code, faulty, length)
    fused = None if code == "unfused_optimizer" and faulty else True
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=fused, capturable=code == "launch_bound")
    batches: Iterator[Tensor] = itertools.repeat(torch.randint(1024, (batch, length + 1), device="cuda"))
    if code == "dataloader":
        batches = iter(DataLoader(SlowTexts(), batch_size=batch, num_workers=0 if faulty else 6, pin_memory=True))
    upload = torch.zeros(64 << 20 if code == "pageable_copy" else 0, pin_memory=not faulty)

    def step() -> None:
        tokens = next(batches).to("cuda", non_blocking=True)
        if upload.numel():
            upload.to("cuda", non_blocking=not faulty)
        with torch.autocast("cuda", torch.bfloat16, enabled=code == "no_tensor_cores" and not faulty):
            loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if code == "allocator" and faulty:
            torch.cuda.empty_cache()

    return capture.Case(replayed(step) if code == "launch_bound" and not faulty else step, model=model)


CODES = (
    *("dataloader", "pageable_copy", "allocator", "launch_bound", "unfused_optimizer", "expert_loop"),
    *("no_tensor_cores", "misaligned_gemm", "unfused_attention", "attention_mask", "recompute", "elementwise_chain"),
)

if __name__ == "__main__":
    names = [f"{code}-{when}" for code in sys.argv[2:] or CODES for when in ("before", "after")]
    capture.sweep(build, names, sys.argv[1], calls=4, warmup=14)
