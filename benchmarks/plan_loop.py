"""A newcomer's training loop, with a switch for each finding that does what the finding advises and no more."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from benchmarks.plan_models import IGNORED, Example, Fixes, Job

DEVICE = "cuda"
COMMON_CODES = (
    *("dataloader", "pageable_copy", "sync", "host_pause", "unfused_optimizer"),
    *("no_tensor_cores", "misaligned_gemm", "elementwise_chain", "launch_bound"),
)
COMPILING = frozenset({"elementwise_chain", "launch_bound"})
# These change what the model computes or how it is compiled. Loops that agree on them share a model.
OF_THE_MODEL = COMPILING | {"no_tensor_cores", "misaligned_gemm", "unfused_attention", "recompute"}

WORKERS = 12  # of 16 cores; the rest are for the loop, autograd and pinning
PREFETCH_FACTOR = 2  # the DataLoader's default
LOG_EVERY = 50  # steps, once `sync` is fixed


@functools.cache
def shared_model(job: Job, fixes: Fixes) -> nn.Module:
    with torch.device(DEVICE):
        model = job.model(fixes).train()
    if fixes & COMPILING:
        return torch.compile(model, mode="reduce-overhead" if "launch_bound" in fixes else None)
    return model


@functools.cache
def shared_batches(job: Job, workers: int, pinned: bool) -> Iterator[Example]:
    loader = DataLoader(
        job.dataset(),
        job.batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        multiprocessing_context="fork" if workers else None,  # a spawned process would spawn them, which is slow
        pin_memory=pinned,
    )
    return iter(loader)


class Loop:
    def __init__(self, job: Job, fixes: Fixes) -> None:
        self.job, self.fixes = job, fixes
        self.workers = WORKERS if "dataloader" in fixes else 0
        self.batches = shared_batches(job, self.workers, "pageable_copy" in fixes)
        self.model = shared_model(job, fixes & OF_THE_MODEL)
        fused = True if "unfused_optimizer" in fixes else None  # False would turn off the default, foreach, too
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=fused)
        self.copy_stream = torch.cuda.Stream() if "pageable_copy" in fixes else None
        self.sums = torch.zeros(2, device=DEVICE)
        self.logged: list[list[float]] = []
        self.steps = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """For the fix that acts on the whole process."""
        if "host_pause" in self.fixes:
            gc.freeze()
        try:
            yield
        finally:
            gc.unfreeze()

    def step(self) -> None:
        inputs, labels = self._upload(next(self.batches))
        with torch.autocast(DEVICE, torch.bfloat16, enabled="no_tensor_cores" in self.fixes):
            loss, logits = self.job.loss_and_logits(self.model, inputs, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps += 1
        self._log(loss.detach(), logits.argmax(-1), labels)
        if "allocator" in self.job.own_codes and "allocator" not in self.fixes:
            torch.cuda.empty_cache()

    def _upload(self, batch: Example) -> list[Tensor]:
        if self.copy_stream is None:
            return [tensor.to(DEVICE, non_blocking="sync" in self.fixes) for tensor in batch]
        with torch.cuda.stream(self.copy_stream):
            uploaded = [tensor.to(DEVICE, non_blocking=True) for tensor in batch]
        torch.cuda.current_stream().wait_stream(self.copy_stream)
        for tensor in uploaded:
            tensor.record_stream(torch.cuda.current_stream())
        return uploaded

    def _log(self, loss: Tensor, guesses: Tensor, labels: Tensor) -> None:
        scored = labels != IGNORED
        if "sync" not in self.fixes:
            self.logged.append([loss.item(), (guesses[scored] == labels[scored]).float().mean().item()])
            return
        self.sums += torch.stack([loss, (guesses == labels).sum() / scored.sum()])
        if self.steps % LOG_EVERY == 0:
            self.logged.append((self.sums / LOG_EVERY).tolist())
            self.sums.zero_()
