"""A newcomer's training loop, with a switch for each action that does what the plan advises and no more."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from benchmarks.actions.models import Job

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # the CPU serves to try the script
LOG_EVERY = 50  # steps, once the syncs are removed
_OF_THE_MODEL = {"sdpa", "channels_last", "checkpointing", "pad_dimensions", "compile"}
_STEPS_BEFORE_CAPTURE = 3

_models: dict[frozenset[str], nn.Module] = {}  # loops that agree on them share one, which is compiled once


def _model(job: Job, actions: Sequence[str]) -> nn.Module:
    own = _OF_THE_MODEL | {"cuda_graphs", "autocast", "tf32"} if "compile" in actions else _OF_THE_MODEL
    key = frozenset(own.intersection(actions))
    if key not in _models:
        with torch.device(DEVICE):
            model = job.model(key).train()
        if "channels_last" in key:
            model = model.to(memory_format=torch.channels_last)
        if "compile" in key:
            model = torch.compile(model, dynamic=False, mode="reduce-overhead" if "cuda_graphs" in key else None)
        _models[key] = model
    return _models[key]


def forget_models(but: nn.Module | None = None) -> None:
    for key in [key for key, model in _models.items() if model is not but]:
        del _models[key]


def _bytes_of(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@functools.cache
def _batch(job: Job, size: int) -> list[Tensor]:
    return [tensor.pin_memory() if DEVICE == "cuda" else tensor for tensor in job.batch(size)]


class Loop:
    """Each step uploads a pinned batch, runs forward and backward, clips, steps AdamW and reads the loss."""

    def __init__(self, job: Job, actions: Sequence[str]) -> None:
        self.job, self.actions, self.steps = job, actions, 0
        amounts = {name: float(amount) for name, _, amount in (one.partition("=") for one in actions) if amount}
        self.batch = _batch(job, round(job.batch_size * amounts.get("batch_factor", 1)))
        self.passes = round(1 / amounts.get("micro_batch_factor", 1))
        self.model = _model(job, actions)
        torch.set_float32_matmul_precision("high" if "tf32" in actions else "highest")
        self.is_one_graph = "cuda_graphs" in actions and "compile" not in actions
        fused = True if "fused_optimizer" in actions else None  # False would turn off the default, foreach, too
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=fused, capturable=self.is_one_graph)
        for parameter in self.model.parameters():  # so that a peak has the state, even if only a first step allocates
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses = torch.zeros((), device=DEVICE)
        if self.is_one_graph:
            self._capture()

    @property
    def others_bytes(self) -> int:
        """What the models of other loops hold, which is no part of this one's peak."""
        return sum(_bytes_of(model) for model in _models.values() if model is not self.model)

    def step(self) -> None:
        if self.is_one_graph:
            for kept, tensor in zip(self._inputs, self.batch, strict=True):
                kept.copy_(tensor, non_blocking=True)
            self._graph.replay()
        self.losses += self._loss if self.is_one_graph else self._train(self._uploaded())
        self.steps += 1
        if "remove_syncs" not in self.actions or self.steps % LOG_EVERY == 0:
            self.losses.item()

    def _uploaded(self) -> list[Tensor]:
        return [tensor.to(DEVICE, non_blocking=True) for tensor in self.batch]

    def _train(self, batch: list[Tensor]) -> Tensor:
        if "channels_last" in self.actions:
            batch = [one.contiguous(memory_format=torch.channels_last) if one.dim() == 4 else one for one in batch]
        for part in zip(*(tensor.chunk(self.passes) for tensor in batch), strict=True) if self.passes > 1 else [batch]:
            with torch.autocast(DEVICE, torch.bfloat16, "autocast" in self.actions, not self.is_one_graph):
                loss = self.job.loss(self.model, *part)
            loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def _capture(self) -> None:
        self._inputs, self._graph, side = self._uploaded(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            for _ in range(_STEPS_BEFORE_CAPTURE):
                self._train(self._inputs)
        with torch.cuda.graph(self._graph, stream=side):
            self._loss = self._train(self._inputs)
