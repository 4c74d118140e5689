"""A GPT under FSDP2 with bf16 mixed precision and AdamW, as rank 0 of 4. It needs one GPU.

The process group is torch's fake one: shards and gathered copies have their real sizes, but no data is exchanged, so
the loss means nothing.

    capture benchmarks/memory_jobs/fsdp2.py --batch 4 --cap-gib 16
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 32_000, 512, 1536, 12, 16
WORLD_SIZE = 4
GIB = 2**30


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(2, (3, HEADS, -1)).unbind(2))
        return self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--cap-gib", type=float, help="the most that torch may reserve on the GPU")
    parser.add_argument("--steps", type=int, default=14)
    options = parser.parse_args()
    if options.cap_gib:
        torch.cuda.set_per_process_memory_fraction(options.cap_gib * GIB / torch.cuda.mem_get_info()[1])

    torch.manual_seed(0)
    dist.init_process_group("fake", rank=0, world_size=WORLD_SIZE, store=FakeStore())
    mesh = init_device_mesh("cuda", (WORLD_SIZE,))
    with torch.device("cuda"):
        model = GPT()
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32))
    torch.cuda.empty_cache()  # of the whole weights
    optimizer = torch.optim.AdamW(model.parameters())

    rows = torch.randint(VOCABULARY, (options.batch * options.steps, LENGTH + 1))
    for batch in DataLoader(rows, batch_size=options.batch):
        tokens = batch.cuda()
        loss = functional.cross_entropy(model(tokens[:, :-1]).float().flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"max_memory_allocated {torch.cuda.max_memory_allocated()}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
