"""A long job under Lightning that knows nothing of capture. With several devices, Lightning starts the ranks itself.

capture --exit --ranks all examples/lightning_job.py [DEVICES [STRATEGY]]
"""

import sys

import lightning
import torch
from gpt import GPT, next_token_loss
from torch.utils.data import DataLoader

VOCABULARY, LENGTH, ROWS = 256, 32, 512


class Task(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = GPT(layers=2, width=64, vocabulary=VOCABULARY, length=LENGTH)

    def training_step(self, tokens: torch.Tensor) -> torch.Tensor:
        return next_token_loss(self.model, tokens)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def main(devices: str = "1", strategy: str = "auto") -> None:
    trainer = lightning.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=int(devices),
        strategy=strategy,
        max_steps=100_000,
        logger=False,
        enable_checkpointing=False,
    )
    rows = list(torch.randint(VOCABULARY, (ROWS, LENGTH + 1)))
    trainer.fit(Task(), DataLoader(rows, batch_size=4))


if __name__ == "__main__":
    main(*sys.argv[1:])
