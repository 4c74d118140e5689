"""Evaluation, saves and a loader's restart, as stretches of the host's time. Most are inferred."""

import numpy as np
import polars as pl

from analyze.analysis.occasions.signs import signs_of
from analyze.analysis.scope import Scope
from analyze.model.fitted import PAUSE_NS
from analyze.model.indices import Index, as_index, median_low
from analyze.model.intervals import Intervals

_FEWEST_PRODUCTS = 4  # matrix ops; fewer are a metric's, and no run of a model
_LEAST_OF_A_PASS = 0.5  # of the matrix ops in one forward pass of training
_FEWEST_TENSORS, _LEAST_SAVED_BYTES = 16, 16 << 20  # downloads in a row; fewer or smaller ones are metrics
_SLOW_FETCH = 10  # times the usual one
_start, _end = pl.col("start"), pl.col("end")


def saves(scope: Scope) -> Intervals:
    """Calls that save, or else many downloads in a row in only some steps, with the time to write them."""
    if (marked := Intervals.of(signs_of(scope).calls_of("save"))).length or scope.linked.has_stacks:
        return marked
    is_download = pl.col("direction").eq_missing("device_to_host")
    if not scope.workload.trains or scope.launches.select(is_download.sum()).item() < _FEWEST_TENSORS:
        return marked
    runs = (
        scope.launches.select("step", "bytes", "launch_start", "launch_end", is_download=is_download)
        .drop_nulls("launch_start")
        .with_columns(
            fetches=pl.lit(pl.Series(scope.stalled("dataloader").starts)).search_sorted(pl.col("launch_start"))
        )
        .with_columns(run=pl.struct("is_download", "fetches").rle_id())
        .filter("is_download")
        .group_by("run")
        .agg(pl.first("step"), pl.sum("bytes"), pl.len(), start=pl.min("launch_start"), end=pl.max("launch_end"))
        .filter(pl.col("len") >= _FEWEST_TENSORS, pl.col("bytes") >= _LEAST_SAVED_BYTES)
    )
    if runs.is_empty() or runs["step"].n_unique() == scope.steps:
        return marked
    # Out to the launch or the fetch on either side, within the step.
    launched = scope.launches.select(start="launch_start", end="launch_end")
    others = (Intervals.of(launched) | scope.stalled("dataloader", "optimizer")) - Intervals.of(runs)
    free = (Intervals.of(scope.slots) - others).frame()
    return Intervals.of(free.filter(Intervals.of(runs).within(as_index(free["start"]), as_index(free["end"])) > 0))


def evaluations(scope: Scope) -> Intervals:
    """Runs of the model that no backward pass follows, beyond those that every step has, as for a teacher."""
    if not scope.workload.trains or scope.steps < 2:
        return Intervals.none()
    ops = scope.linked.ops
    forward = scope.matrix_work.filter(pl.col("phase") == "forward", pl.col("matrix_op") < ops.height)
    counts = forward["step"].value_counts()["count"]
    if counts.is_empty() or np.ptp(counts.to_numpy()) < _FEWEST_PRODUCTS:
        return Intervals.none()
    is_training = pl.col("phase").is_in(["backward", "recompute", "optimizer"])
    makers = ops.select("start", "end")[ops["origin_id"].drop_nulls().unique()]
    training = Intervals.of(pl.concat([scope.outermost_ops.filter(is_training).drop("phase"), makers]))
    if makers.is_empty():
        return Intervals.none()

    begun = ops["start"].gather(forward["matrix_op"])
    products = forward.select("step", start=begun, gap=training.starts.searchsorted(as_index(begun)))
    is_trained = Intervals.of(makers).within(as_index(begun), as_index(ops["end"].gather(forward["matrix_op"]))) > 0
    trained_steps = scope.in_steps(ops.select("step", "phase")).filter(phase="backward")["step"].unique()
    untrained = products.filter(~is_trained, pl.col("step").is_in(trained_steps.implode()))
    by_step = untrained["step"].value_counts()["count"]
    usual = min(by_step) if len(by_step) == len(trained_steps) and len(by_step) else 0
    # A step that accumulates gradients has several passes, and evaluation may be just one.
    passes = np.count_nonzero(
        np.diff(Intervals.of(scope.outermost_ops.filter(is_training)).starts.searchsorted(begun.sort()))
    )
    least = max(_FEWEST_PRODUCTS, _LEAST_OF_A_PASS * is_trained.sum() / (passes + 1))
    gaps = untrained.group_by("step", "gap").agg(pl.len(), first=_start.min(), last=_start.max())
    is_largest = pl.col("len") == pl.col("len").max().over("step")
    gaps = gaps.filter(is_largest, pl.col("len") >= least, pl.col("len").sum().over("step") >= usual + least)
    return _whole_gaps(scope, gaps.join(scope.slots, on="step"), training)


def _whole_gaps(scope: Scope, gaps: pl.DataFrame, training: Intervals) -> Intervals:
    """From the training before to the training after, within the step, and without the fetch of its next batch."""
    place = as_index(gaps["gap"])
    starts = np.maximum(np.append(0, training.ends)[place], as_index(gaps["start"]))
    ends = np.minimum(np.append(training.starts, np.iinfo(np.int64).max)[place], as_index(gaps["end"]))
    fetches = np.append(0, scope.stalled("dataloader").starts)
    last_fetch = fetches[fetches.searchsorted(ends) - 1]
    is_next_batch = (last_fetch > as_index(gaps["last"])) & (ends < as_index(gaps["end"]))
    return Intervals.union(starts, np.where(is_next_batch, last_fetch, ends))


def restarts(scope: Scope, others: Intervals) -> Intervals:
    """A slow fetch in a step with more fetches than usual: one of them found the epoch at its end."""
    fetches = scope.stalls.filter(~pl.col("is_in_main_process"), cause="dataloader")
    if fetches.is_empty() or scope.steps < 2:
        return Intervals.none()
    outermost = Intervals.of(fetches)  # with stacks, each is both a range and a frame
    starts, ends = outermost.starts, outermost.ends
    step = as_index(scope.slots["end"]).searchsorted(starts, side="right")
    counts = np.bincount(step, minlength=scope.steps)
    is_slow = ends - starts > max(PAUSE_NS, _SLOW_FETCH * median_low((ends - starts).tolist()))
    is_slow &= (counts[step] > counts[: scope.steps].min()) & ~others.contains(starts)
    slow = np.flatnonzero(is_slow)
    return Intervals.union(_since_last_fetch(scope, outermost, slow), ends[slow]) - others


def _since_last_fetch(scope: Scope, fetches: Intervals, chosen: Index) -> Index:
    """Workers are stopped in the fetch before, and started between the two."""
    launched, before = np.sort(as_index(scope.launches["launch_start"])), np.maximum(chosen - 1, 0)
    follows = launched.searchsorted(fetches.starts[before]) == launched.searchsorted(fetches.starts[chosen])
    return np.where(follows & (len(launched) > 0), fetches.starts[before], fetches.starts[chosen])
