"""What the jobs share. Nothing is planted here."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

DEVICE = torch.device("cuda")
PERIOD = 4  # steps from one piece of occasional work to the next


@dataclass(frozen=True)
class Step:
    """A job's step function, which takes the step's number, with the model that `capture` needs."""

    run: Callable[[int], object]
    model: nn.Module


def pinned(batch: Tensor) -> Tensor:
    return batch.pin_memory()


def pinned_images(count: int, side: int) -> Tensor:
    return pinned(torch.randint(256, (count, side, side, 3), dtype=torch.uint8))


def upload(batch: Tensor) -> Tensor:
    return batch.to(DEVICE, non_blocking=True)


def upload_images(batch: Tensor) -> Tensor:
    """Bytes travel, and become channels-last floats on the GPU."""
    return upload(batch).permute(0, 3, 1, 2) / 255


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16)


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def update(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def conv_block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def mlp_block(width: int) -> Residual:
    return Residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
