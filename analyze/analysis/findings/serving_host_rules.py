"""Findings about the host of a model that generates tokens."""

import polars as pl

from analyze.analysis.common import total
from analyze.analysis.findings.engines import hint
from analyze.analysis.findings.evidence import Evidence, Finding
from analyze.analysis.findings.host_rules import avoidable_syncs, without_syncs
from analyze.analysis.findings.launch_rules import GRAPH_GAP, GRAPH_HOST, WORTH_A_GRAPH
from analyze.analysis.findings.proofs import in_iterations, in_syncs
from analyze.analysis.replay.changes import Change, on_gpu, on_host, without_waits
from analyze.analysis.replay.work import calls_of
from analyze.analysis.serving.figures import count_of
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals
from analyze.model.words import counted, duration, number, sentences

_MOST_CALLS_AROUND_GRAPH = 12  # a model that is one graph still has a few launches for its logits
_OF_LAUNCHING = ("launches", "graph_share", "host_gap_us", "wall_us")
_kind = pl.col("kind")


def _in_model(iterations: pl.DataFrame) -> Intervals:
    return Intervals.of(iterations.select(start="model_start", end="model_end"))


def _idle_each(evidence: Evidence, spans: Intervals, count: int) -> str:
    """The GPU's idle time while the host is in these stretches, for each of `count`."""
    devices = evidence.scope.devices
    return duration(sum((gpu.idle & spans).length for gpu in devices) / len(devices) / count / 1000)


def _eager(evidence: Evidence, kinds: pl.Expr) -> tuple[pl.DataFrame, str, Change] | None:
    """Those of the iterations that are launched piece by piece, what that costs, and the change that graphs make."""
    iterations = evidence.scope.iterations.filter(kinds)
    calls = evidence.launched_in(_in_model(iterations)).group_by("iteration").agg(calls=pl.col("call_id").n_unique())
    eager = iterations.join(calls, on="iteration").filter(pl.col("calls") > _MOST_CALLS_AROUND_GRAPH)
    if eager.is_empty():
        return None
    spans = _in_model(eager)
    launches = evidence.launched_in(spans)
    kind = eager["kind"][0] if eager["kind"].n_unique() == 1 else None
    pieces = ", as graphs with eager work between them" if launches["graph"].any() else ""
    cost = (
        f"In {count_of(eager.height, kind)} of {number(iterations.height)}, the model takes "
        f"{number(round(total(eager, 'calls') / eager.height))} launches{pieces}. As traced, the GPU waits "
        f"{_idle_each(evidence, spans, eager.height)} between them in each."
    )
    launching = spans - evidence.not_launching - calls_of(launches.filter("graph"))
    return eager, cost, on_host(launching, GRAPH_HOST) + on_gpu(launches.filter(~pl.col("graph")), 1, GRAPH_GAP)


def launch_bound(evidence: Evidence) -> Finding | None:
    if not (found := _eager(evidence, (_kind == "decode").fill_null(True))):
        return None
    eager, cost, change = found
    has_syncs = bool(_in_model(eager).contains(as_index(evidence.stalls("sync")["start"])).any())
    return Finding(
        title="Decode runs outside CUDA graphs" if eager["kind"].count() else "The model runs outside CUDA graphs",
        evidence=cost,
        fix=sentences(
            "Replay each pass as one graph.",
            hint(evidence.scope.linked.engine, "launch_bound"),
            "The syncs inside the model have to go first." if has_syncs else None,
        ),
        proofs=[in_iterations(eager, *_OF_LAUNCHING)],
        change=change,
        is_upper_bound=has_syncs,
        least_share=WORTH_A_GRAPH,
    )


def eager_prefill(evidence: Evidence) -> Finding | None:
    if not (found := _eager(evidence, _kind.is_in(["prefill", "mixed"]))):
        return None
    eager, cost, change = found
    return Finding(
        title="Short prefills wait for their launches",
        evidence=cost,
        fix=sentences(
            "Put more prompts in one pass, or replay the layers as graphs for a few padded lengths.",
            hint(evidence.scope.linked.engine, "eager_prefill"),
        ),
        proofs=[in_iterations(eager, *_OF_LAUNCHING)],
        change=change,
        is_upper_bound=True,  # attention usually stays outside such graphs
        least_share=WORTH_A_GRAPH,
    )


def _with_last_launch(evidence: Evidence) -> pl.DataFrame:
    """The iterations, with `sampled`: when the host had launched the model and its sampling."""
    sampling = evidence.launches.filter(part="sampling").group_by("iteration").agg(last=pl.col("launch_end").max())
    iterations = evidence.scope.iterations.join(sampling, on="iteration", how="left", maintain_order="left")
    return iterations.with_columns(sampled=pl.max_horizontal("last", "model_end"))


def sync(evidence: Evidence) -> Finding | None:
    syncs, iterations = avoidable_syncs(evidence), _with_last_launch(evidence)
    if evidence.scope.linked.engine:  # its wait for the sampled tokens is the scheduler's
        inside = Intervals.of(iterations.select(start="model_start", end="sampled"))
        syncs = syncs.filter(inside.contains(as_index(syncs["start"])))
        remedy = (
            "Find the sampling option, logits processor or grammar that reads a tensor on the host, and have it work "
            "on the whole batch on the GPU."
        )
    else:
        remedy = (
            "Keep the tokens on the GPU: sample with tensor ops, and check for the end of the text or stream it only "
            "every few tokens."
        )
    if syncs.is_empty() or iterations.is_empty():
        return None
    in_model = _in_model(iterations).contains(as_index(syncs["start"])).sum() > syncs.height / 2
    return Finding(
        title=f"Syncs {'inside the model' if in_model else 'around sampling'} drain the GPU's queue",
        evidence=f"The host waits for the GPU {counted(round(syncs.height / iterations.height, 1), 'time')} an "
        f"iteration{evidence.mostly(syncs)}.",
        fix="Replace .item(), nonzero and boolean indexing there with masks and torch.where." if in_model else remedy,
        proofs=[in_syncs(syncs)],
        change=without_syncs(evidence, syncs),
    )


def scheduler(evidence: Evidence) -> Finding | None:
    # Before the first iteration the trace does not show what would have hidden the host's work.
    iterations = _with_last_launch(evidence)
    after_last = pl.when(pl.col("iteration").diff() == 1).then(pl.col("sampled").shift()).otherwise("start")
    turns = iterations.with_columns(start=after_last, end="model_start").filter("follows")
    if turns.is_empty():
        return None
    engine, between = evidence.scope.linked.engine, Intervals.of(turns)
    own = between - evidence.scope.stalled("compile", "allocator", "profiler") - evidence.unrecorded
    syncs = evidence.stalls("sync")
    syncs = syncs.filter(between.contains(as_index(syncs["start"])))
    working = duration((own - evidence.scope.blocked).length / turns.height / 1000)
    if engine:
        fix = sentences(
            "Have the engine prepare the next batch while this one runs.",
            hint(engine, "scheduler"),
            "If it does so already, a sync or a slow CPU is in the way; record with stacks to see which.",
        )
    else:
        fix = "Do less in Python for each token, or use a serving engine, which prepares a pass while the last runs."
    return Finding(
        title="Nothing hides the scheduler's time" if engine else "Nothing hides the host's work between passes",
        evidence=sentences(
            f"From one pass to the next the host works for {working}, "
            f"and the GPU waits for {_idle_each(evidence, own, turns.height)}, as traced.",
            f"The host also waits for the GPU there{evidence.mostly(syncs)}." if engine and syncs.height else None,
        ),
        fix=fix,
        proofs=[in_iterations(turns, "host_gap_us", "wall_us")],
        change=on_host(own, 0) + (without_waits(own) if engine else Change()),
        is_upper_bound=True,  # only as much can be hidden as a pass takes on the GPU
    )
