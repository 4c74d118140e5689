"""Data-parallel training that knows nothing of capture. The last rank is slow on purpose: it waits for its data.

torchrun --standalone --nproc-per-node 2 -m capture --out traces/ranks --ranks all examples/ddp.py [WORKERS]
"""

import gc
import os
import sys
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.distributed.nn  # an optimizer imports it otherwise, and its default arguments then keep the group alive
from gpt import DEVICE, GPT, ON_GPU, next_token_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

LAYERS, WIDTH, LENGTH, BATCH, VOCABULARY = (2, 512, 512, 8, 4096) if ON_GPU else (2, 64, 32, 2, 256)
STEPS = 15
SLOW_RANK_DELAY_S = 0.010


class Batches(IterableDataset):
    def __iter__(self) -> Iterator[torch.Tensor]:
        for _ in range(STEPS):
            if dist.get_rank() == dist.get_world_size() - 1:
                time.sleep(SLOW_RANK_DELAY_S)
            yield torch.randint(VOCABULARY, (BATCH, LENGTH + 1))


def train(workers: int) -> None:
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(GPT(layers=LAYERS, width=WIDTH, vocabulary=VOCABULARY, length=LENGTH).to(DEVICE))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for tokens in DataLoader(Batches(), batch_size=None, num_workers=workers):
        next_token_loss(model, tokens.to(DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()


def main() -> None:
    gpus = torch.cuda.device_count()
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL refuses two ranks on one GPU.
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    train(workers=int(sys.argv[1]) if sys.argv[1:] else 0)
    # Gloo's threads end only once nothing holds the group. One that outlives Python can abort the process.
    gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
