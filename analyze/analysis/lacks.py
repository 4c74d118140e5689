"""What a trace lacks for a verdict. Every command asks here, and gives no bound, plan or prediction without it."""

from typing import NamedTuple

import polars as pl

from analyze.analysis.scope import Scope, once_for_steps
from analyze.model.header import OUT_OF_MEMORY
from analyze.model.linked import Linked
from analyze.model.vocabulary import KERNEL_LAUNCHES, LAUNCHING_CALLS, MATRIX_CLASSES
from analyze.model.words import percent, sentences

_MOST_LOST = 0.05  # of the launches; the gaps that more leave would read as a fault of the host's
_LONGEST_GPU_OP_NS = 500_000  # an op hands its work to a GPU in tens of microseconds
_RECORD_THE_GPU = "Record with ProfilerActivity.CUDA; if that was on, CUPTI failed, as it can under WSL."


class Lacks(NamedTuple):
    stopped_by: str | None  # what ended the job inside a step; the steps before it can still be judged
    # These are whole sentences.
    whole_step: str | None
    gpu_work: str | None

    @property
    def stop(self) -> str | None:
        if self.stopped_by == OUT_OF_MEMORY:
            return f"The job ran out of memory ({self.stopped_by}) while it was traced."
        return self.stopped_by and f"The job was stopped by {self.stopped_by} while it was traced."

    @property
    def missing(self) -> str | None:
        """Why there is no verdict; None if there is one."""
        if not (self.whole_step or self.gpu_work):
            return None
        return sentences(self.stop, self.whole_step, self.gpu_work)


@once_for_steps
def lacks_of(steady: Scope) -> Lacks:
    linked = steady.linked
    return Lacks(linked.header.stopped_by, _whole_step(linked), _gpu_work(steady))


def died_before_tracing(linked: Linked) -> bool:
    """`capture` then leaves only its record of the memory."""
    return linked.header.failed_request is not None and not (
        linked.has_ops or linked.launches.height or linked.header.is_cut
    )


def _whole_step(linked: Linked) -> str | None:
    if linked.step_source is not None:
        return None
    if died_before_tracing(linked):
        return "The file has only what held the memory then, and no times. Record a run that gets through its steps."
    if linked.has_unfinished_step:
        return "No step was finished, so there is no verdict. Record a run that gets through one."
    if linked.header.stopped_by:
        return "The trace shows no whole step, so there is no verdict. Record a run that gets through its steps."
    return None


def _gpu_work(steady: Scope) -> str | None:
    linked = steady.linked
    if died_before_tracing(linked):
        return None
    if linked.header.is_cut:
        where = "and may lack GPU events" if steady.has_gpu else "before any GPU event"
        return f"The file is cut short {where}, so there is no verdict. Copy or record it again."
    if not steady.workload.runs:
        return None
    if not steady.has_gpu:
        if _shows_gpu_job(linked):
            return f"The job's GPU work was not recorded, so there is no verdict. {_RECORD_THE_GPU}"
        if linked.header.may_use_gpu and linked.has_ops and not _computes_on_cpu(linked.ops):
            return (
                "The machine has a GPU, but no work on it was recorded and the ops do not show a CPU job, "
                f"so there is no verdict. {_RECORD_THE_GPU}"
            )
    elif (lost := _lost_share(steady)) > _MOST_LOST:
        return (
            f"The GPU work of {percent(lost)} of the launches was not recorded, so there is no verdict. "
            "Record fewer steps and synchronize before recording stops, or choose complete ones with --steps."
        )
    return None


def _shows_gpu_job(linked: Linked) -> bool:
    return bool(
        linked.calls["kind"].is_in(LAUNCHING_CALLS).any()
        or linked.ops["is_gpu_only"].any()
        or linked.memory["device"].count()
    )


def _computes_on_cpu(ops: pl.DataFrame) -> bool:
    """Most of the innermost matrix ops are the CPU's own, call one that is, or take longer than a launch."""
    op_id = pl.col("op_id")
    matrix = ops.filter(pl.col("class").is_in(MATRIX_CLASSES))
    innermost = matrix.filter(~op_id.is_in(matrix["parent_id"].implode()))
    on_cpu = innermost.filter(
        pl.col("is_cpu_only")
        | op_id.is_in(ops.filter("is_cpu_only")["parent_id"].implode())
        | (pl.col("end") - pl.col("start") > _LONGEST_GPU_OP_NS)
    )
    return on_cpu.height * 2 > innermost.height


def _lost_share(steady: Scope) -> float:
    """A graph's launch stands for many kernels, so those are counted apart."""
    calls = steady.linked.calls.select("kind", "step", "is_lost").filter(pl.col("kind").is_in(KERNEL_LAUNCHES))
    shares = calls.join(steady.slots, on="step", how="semi").group_by(pl.col("kind") == "graph_launch")
    return max([_unrecorded_share(steady), *shares.agg(pl.col("is_lost").mean())["is_lost"]])


def _unrecorded_share(steady: Scope) -> float:
    """Where the GPU's tracing began late, was switched off or ran out of buffers, only the ops go on.

    Steps with just as many ops did the same work, so as many of their ops should launch. Ops count and not launches,
    since one op launches many while cuDNN tunes it.
    """
    linked = steady.linked
    kernels = linked.launches.select("step", "kind", "op_id", "launch_start").filter(kind="kernel")
    kernels = kernels.drop_nulls(["step", "launch_start"])
    first, last = (pl.lit(time, pl.Int64) for time in (kernels["launch_start"].min(), kernels["launch_start"].max()))
    is_outside = (pl.col("end") < first) | (pl.col("start") > last)
    ops = linked.ops.select("step", outside=is_outside).drop_nulls("step")
    steps = ops.group_by("step").agg(pl.col("outside").sum(), ops=pl.len())
    launching = kernels.group_by("step").agg(launching=pl.col("op_id").n_unique())
    steps = steps.join(launching, on="step", how="left").fill_null(0)
    seen = pl.col("launching")
    fewer = seen.max().over("ops") - seen
    # Between two launches tracing was on. An op that launches nothing there had no work, like an expert with no token.
    steps = steps.with_columns(lost=pl.when(seen == 0).then(fewer).otherwise(pl.min_horizontal(fewer, "outside")))
    recorded, lost = steps.join(steady.slots, on="step", how="semi").select(pl.col("launching", "lost").sum()).row(0)
    return float(lost / (recorded + lost)) if lost else 0
