"""Sweeps over a mixture-of-experts model with LoRA, checkpointing and a chunked loss.

python examples/moe.py experts traces/experts    # a loop over experts against grouped GEMMs
python examples/moe.py padding traces/padding    # full rows against a half-padded one
python examples/moe.py lengths traces/scaling
"""

import argparse

import torch
import torch.nn.functional as F
from gpt import DEVICE, ON_GPU
from moe_model import MoEModel
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import capture

LAYERS, WIDTH, EXPERTS, VOCABULARY = (2, 1024, 16, 16384) if ON_GPU else (2, 64, 4, 256)
LENGTH, LENGTHS = (4096, (4096, 16384, 65536)) if ON_GPU else (32, (16, 32, 64))
BATCH = 2
LOSS_CHUNKS = 2
IGNORED = -100


def chunked_loss(model: MoEModel, hidden: Tensor, targets: Tensor) -> Tensor:
    def chunk_loss(rows: Tensor, wanted: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(rows).float(), wanted, ignore_index=IGNORED, reduction="sum")

    chunks = zip(hidden.flatten(0, 1).chunk(LOSS_CHUNKS), targets.flatten().chunk(LOSS_CHUNKS), strict=True)
    return sum(checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks) / (targets != IGNORED).sum()


def make_case(
    length: int = LENGTH, *, grouped: bool = True, padded: bool = False, timer: capture.RegionTimer | None = None
) -> capture.Case:
    torch.manual_seed(0)
    model = MoEModel(layers=LAYERS, width=WIDTH, experts=EXPERTS, vocabulary=VOCABULARY, grouped=grouped)
    model.to(DEVICE, torch.bfloat16 if ON_GPU else torch.float32)
    tokens, targets = torch.randint(VOCABULARY, (2, BATCH, length), device=DEVICE)
    mask = None
    if padded:
        targets[-1, length // 2 :] = IGNORED
        causal = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
        mask = causal & (targets != IGNORED)[:, None, None, :]
    regions = timer or capture.RegionTimer()

    def step() -> Tensor:
        hidden = model(tokens, mask)
        with regions.region("chunked_loss"):
            loss = chunked_loss(model, hidden, targets)
        loss.backward()
        return loss

    return capture.Case(step, model=model, tokens_per_step=(targets != IGNORED).sum())


def experts_case(name: str) -> capture.Case:
    return make_case(grouped=name == "moe_grouped")


def padding_case(name: str) -> capture.Case:
    return make_case(padded=name == "padded")


def time_the_loss() -> None:
    timer = capture.RegionTimer()
    case = make_case(timer=timer)
    case.step()
    for _ in range(10):
        with timer.step():
            case.step()
    print(timer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sweep", choices=["experts", "padding", "lengths"])
    parser.add_argument("out", help="the folder for the traces")
    args = parser.parse_args()

    if args.sweep == "experts":
        capture.check_variants(experts_case, ["moe_loop", "moe_grouped"], rtol=2e-2, atol=5e-7)
        time_the_loss()
        capture.sweep(experts_case, ["moe_loop", "moe_grouped"], args.out, calls=2)
    elif args.sweep == "padding":
        capture.sweep(padding_case, ["unpadded", "padded"], args.out, calls=2)
    else:
        capture.sweep(make_case, LENGTHS, args.out, calls=2, label="length")


if __name__ == "__main__":
    main()
