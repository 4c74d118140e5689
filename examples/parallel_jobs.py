"""Small jobs of four ranks, one for each kind of parallelism, with a delay to plant.

    python examples/parallel_jobs.py mesh traces/ --slow-rank 2 --delay-ms 30
    analyze ranks traces/

They run on the CPU with gloo. With --nccl the ranks share one GPU: the records are then real, but the times are not a
cluster's. Each rank also writes `rank<N>.seconds`, its median step before the profiler ran.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.profiler import profile, record_function, schedule

RANKS = 4
BLOCKS = 2
BATCH = 32

Step = Callable[[], None]


class Block(nn.Module):
    """It sleeps in place of heavy work, so that four ranks keep their pace on fewer cores."""

    def __init__(self, settings: argparse.Namespace) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(settings.width, settings.width), nn.Linear(settings.width, settings.width)
        self.work_s = settings.work_ms / 1000
        self.delay_s = settings.delay_ms / 1000 if dist.get_rank() == settings.slow_rank else 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        with record_function("work"):
            time.sleep(self.work_s)
        if self.delay_s:
            with record_function("slow_check"):
                time.sleep(self.delay_s)
        return x + self.down(self.up(x).relu())


def model_and_batch(settings: argparse.Namespace, blocks: int = BLOCKS) -> tuple[nn.Sequential, torch.Tensor]:
    model = nn.Sequential(*(Block(settings) for _ in range(blocks)))
    return model.to(settings.device), torch.randn(BATCH, settings.width, device=settings.device)


def training(model: nn.Module, passes: Callable[[], object]) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, foreach=False)

    def step() -> None:
        passes()
        optimizer.step()
        optimizer.zero_grad()

    return step


def mesh(settings: argparse.Namespace) -> Step:
    """FSDP over two ranks, and tensor parallel over two."""
    grid = init_device_mesh(settings.device, (2, 2), mesh_dim_names=("dp", "tp"))
    model, batch = model_and_batch(settings)
    for block in model:
        parallelize_module(block, grid["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(block, mesh=grid["dp"])
    fully_shard(model, mesh=grid["dp"])
    return training(model, lambda: model(batch).sum().backward())


def pipeline(settings: argparse.Namespace) -> Step:
    """Four stages."""
    rank, (model, batch) = dist.get_rank(), model_and_batch(settings, blocks=1)
    stage = PipelineStage(model, rank, RANKS, torch.device(settings.device))
    order = (ScheduleGPipe if settings.gpipe else Schedule1F1B)(stage, settings.micro_batches, nn.MSELoss())
    inputs, target = [batch] if rank == 0 else [], batch if rank == RANKS - 1 else None
    return training(model, lambda: order.step(*inputs, target=target))


def accumulation(settings: argparse.Namespace) -> Step:
    """DDP that reduces its gradients after every micro-batch; with --fixed, after the last."""
    model, batch = model_and_batch(settings)
    wrapped = nn.parallel.DistributedDataParallel(model)

    def passes() -> None:
        for left in reversed(range(settings.micro_batches)):
            with wrapped.no_sync() if settings.fixed and left else nullcontext():
                wrapped(batch).sum().backward()

    return training(model, passes)


def unbucketed(settings: argparse.Namespace) -> Step:
    """An all-reduce for each gradient; with --fixed, one for all."""
    model, batch = model_and_batch(settings, blocks=16)

    def passes() -> None:
        model(batch).sum().backward()
        gradients = [parameter.grad.view(-1) for parameter in model.parameters() if parameter.grad is not None]
        for message in [torch.cat(gradients)] if settings.fixed else gradients:
            dist.all_reduce(message)

    return training(model, passes)


JOBS = {job.__name__: job for job in (mesh, pipeline, accumulation, unbucketed)}


def run_rank(rank: int, settings: argparse.Namespace, meeting_place: str) -> None:
    torch.set_num_threads(1)
    if settings.nccl:  # NCCL lets ranks share a GPU only if it takes them for different hosts
        os.environ |= dict.fromkeys(("NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"), "1")
        os.environ |= {"NCCL_HOSTID": f"host{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        torch.cuda.set_device(0)
    backend = "nccl" if settings.nccl else "gloo"
    dist.init_process_group(backend, f"file://{meeting_place}", rank=rank, world_size=RANKS)
    step = JOBS[settings.job](settings)
    finish = torch.cuda.synchronize if settings.nccl else lambda: None

    seconds = []
    for _ in range(settings.timed_steps):
        started = time.perf_counter()
        step()
        finish()
        seconds.append(time.perf_counter() - started)
    (settings.folder / f"rank{rank}.seconds").write_text(str(statistics.median(seconds)))

    save = partial(profile.export_chrome_trace, path=str(settings.folder / f"rank{rank}.json.gz"))
    plan = schedule(wait=0, warmup=2, active=settings.steps, repeat=1)
    with profile(schedule=plan, record_shapes=not settings.no_shapes, on_trace_ready=save) as profiler:
        for _ in range(2 + settings.steps):
            step()
            finish()
            profiler.step()
    dist.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that is shutting down


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--slow-rank", type=int)
    parser.add_argument("--delay-ms", type=float, default=30, help="for each pass through a block")
    parser.add_argument("--work-ms", type=float, default=10, help="the same, on every rank")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4, help="to record")
    parser.add_argument("--timed-steps", type=int, default=7, help="before the profiler runs")
    for flag in ("--gpipe", "--fixed", "--nccl", "--no-shapes"):
        parser.add_argument(flag, action="store_true")
    settings = parser.parse_args()
    settings.device = "cuda" if settings.nccl else "cpu"
    settings.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.spawn(run_rank, (settings, f"{scratch}/store"), nprocs=RANKS)


if __name__ == "__main__":
    main()
