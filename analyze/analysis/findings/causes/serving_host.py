"""The host of a model that generates tokens."""

import polars as pl

from analyze.analysis.common import total
from analyze.analysis.findings.actions import Action, Advice, Settings, cuda_graphs, remove_syncs
from analyze.analysis.findings.finding import ON_GPU, SERVER, Found, cause
from analyze.analysis.findings.patterns import avoidable_syncs, is_uncached
from analyze.analysis.findings.proofs import in_iterations, in_syncs
from analyze.analysis.findings.wording import Values
from analyze.analysis.replay.changes import Change, on_host, without_waits
from analyze.analysis.replay.work import StepWork, calls_of
from analyze.analysis.serving.figures import NOUNS
from analyze.model.indices import as_index
from analyze.model.intervals import Intervals

_MOST_CALLS_AROUND_GRAPH = 12  # a model that is one graph still has a few launches for its logits
_kind = pl.col("kind")
_EAGER = (
    "In {eager:{kind}} of {iterations}, the model takes {launches:,.0f} launches[{has_graphs}, as graphs with eager "
    "work between them]. As traced, the GPU waits {idle_ns} between them in each."
)
_DECODE_GRAPHS: Settings = {
    "vLLM": "In vLLM, drop --enforce-eager, keep cudagraph_mode at FULL_AND_PIECEWISE, and have "
    "--max-cudagraph-capture-size cover the batch.",
    "SGLang": "In SGLang, drop --disable-decode-cuda-graph, and have --cuda-graph-max-bs-decode cover the batch (older "
    "releases: --disable-cuda-graph, --cuda-graph-max-bs).",
    None: 'That needs a cache of fixed size; in transformers, pass cache_implementation="static".',
}
_PREFILL_GRAPHS: Settings = {
    "vLLM": "In vLLM, drop --enforce-eager, and have --max-cudagraph-capture-size cover the tokens.",
    "SGLang": "In SGLang, do not pass --disable-prefill-cuda-graph.",
}


def _in_model(iterations: pl.DataFrame) -> Intervals:
    return Intervals.of(iterations.select(start="model_start", end="model_end"))


def _begun_in(spans: Intervals, stalls: pl.DataFrame) -> pl.DataFrame:
    return stalls.filter(spans.contains(as_index(stalls["start"])))


def _idle_ns(work: StepWork, spans: Intervals) -> float:
    """A GPU's idle time while the host is in these stretches."""
    return sum((gpu.idle & spans).length for gpu in work.scope.devices) / len(work.scope.devices)


def _eager(work: StepWork, iterations: pl.DataFrame) -> pl.DataFrame:
    """Those that are launched piece by piece."""
    calls = work.launched_in(_in_model(iterations)).group_by("iteration").agg(calls=pl.col("call_id").n_unique())
    return iterations.join(calls, on="iteration").filter(pl.col("calls") > _MOST_CALLS_AROUND_GRAPH)


def _outside_graphs(work: StepWork, eager: pl.DataFrame, of: int, advice: Advice, is_upper_bound: bool) -> Found:
    spans = _in_model(eager)
    launches = work.launched_in(spans)
    evidence: Values = {
        "eager": eager.height,
        "iterations": of,
        "kind": NOUNS[eager["kind"][0] if eager["kind"].n_unique() == 1 else None],
        "has_kind": eager["kind"].count() > 0,
        "launches": total(eager, "calls") / eager.height,
        "has_graphs": launches["graph"].any(),
        "idle_ns": _idle_ns(work, spans) / eager.height,
    }
    launching = spans - work.not_launching - calls_of(launches.filter("graph"))
    proof = in_iterations(eager, "launches", "graph_share", "host_gap_us", "wall_us")
    return Found(evidence, [proof], cuda_graphs(advice, launching, launches, is_upper_bound), launches)


@cause(10, "[{has_kind}Decode|The model] runs outside [{is_cuda}CUDA ]graphs", _EAGER, jobs=ON_GPU + SERVER)
def launch_bound(work: StepWork) -> Found | None:
    decodes = work.scope.iterations.filter((_kind == "decode").fill_null(True))
    if (eager := _eager(work, decodes)).is_empty():
        return None
    has_syncs = _begun_in(_in_model(eager), work.stalls("sync")).height > 0
    advice = Advice(
        "Replay each iteration as one graph.[ {setting}][{has_syncs} The syncs inside the model have to go first.]",
        _DECODE_GRAPHS,
        has_syncs=has_syncs,
    )
    return _outside_graphs(work, eager, decodes.height, advice, is_upper_bound=has_syncs)


@cause(20, "Short prefills wait for their launches", _EAGER, jobs=ON_GPU + SERVER)
def eager_prefill(work: StepWork) -> Found | None:
    prefills = work.scope.iterations.filter(_kind.is_in(["prefill", "mixed"]))
    if is_uncached(work.scope) or (eager := _eager(work, prefills)).is_empty():
        return None
    advice = Advice(
        "Put more prompts in one iteration, or replay the layers as graphs for a few padded lengths.[ {setting}]",
        _PREFILL_GRAPHS,
    )
    return _outside_graphs(work, eager, prefills.height, advice, is_upper_bound=True)  # attention usually stays outside


def _with_last_launch(work: StepWork) -> pl.DataFrame:
    """The iterations, with `sampled`: when the host had launched the model and its sampling."""
    sampling = work.launches.filter(part="sampling").group_by("iteration").agg(last=pl.col("launch_end").max())
    iterations = work.scope.iterations.join(sampling, on="iteration", how="left", maintain_order="left")
    return iterations.with_columns(sampled=pl.max_horizontal("last", "model_end"))


@cause(
    30,
    "Syncs [{in_model}inside the model|around sampling] drain the GPU's queue",
    "The host waits for the GPU {syncs:time} an iteration[, {place}].",
    jobs=ON_GPU + SERVER,
)
def sync(work: StepWork) -> Found | None:
    syncs, iterations = avoidable_syncs(work), _with_last_launch(work)
    if work.scope.linked.engine:  # its wait for the sampled tokens is the scheduler's
        syncs = _begun_in(Intervals.of(iterations.select(start="model_start", end="sampled")), syncs)
    if syncs.is_empty() or iterations.is_empty():
        return None
    in_model = _begun_in(_in_model(iterations), syncs).height > syncs.height / 2
    advice = Advice(
        "[{in_model}Replace .item(), nonzero and boolean indexing there with masks and torch.where."
        "|{has_engine}Find the sampling option, logits processor or grammar that reads a tensor on the host, and have "
        "it work on the whole batch on the GPU.|Keep the tokens on the GPU: sample with tensor ops, and check for the "
        "end of the text or stream it only every few tokens.]",
        in_model=in_model,
    )
    evidence = {"in_model": in_model, "syncs": syncs.height / iterations.height}
    return Found(evidence, [in_syncs(syncs)], remove_syncs(work, advice, syncs), syncs)


@cause(
    40,
    "Nothing hides [{has_engine}the scheduler's time|the host's work between iterations]",
    "From one iteration to the next the host works for {host_ns}, and the GPU waits for {idle_ns}, as traced."
    "[{has_syncs} The host also waits for the GPU there][{has_syncs}, {place}][{has_syncs}.]",
    jobs=ON_GPU + SERVER,
)
def scheduler(work: StepWork) -> Found | None:
    # Before the first iteration the trace does not show what would have hidden the host's work.
    after_last = pl.when(pl.col("iteration").diff() == 1).then(pl.col("sampled").shift()).otherwise("start")
    turns = _with_last_launch(work).with_columns(start=after_last, end="model_start").filter("follows")
    if turns.is_empty():
        return None
    scope, engine, between = work.scope, work.scope.linked.engine, Intervals.of(turns)
    own = between - scope.stalled("compile", "allocator", "profiler") - Intervals.of(scope.linked.unrecorded)
    syncs = _begun_in(between if engine else Intervals.none(), work.stalls("sync"))  # or else they are `sync`'s
    advice = Advice(
        "[{has_engine}Have the engine prepare the next batch while this one runs.|Do less in Python for each token, or "
        "use a serving engine, which prepares an iteration while the last runs.][ {setting}][{has_engine} If it does "
        "so already, a sync or a slow CPU is in the way.][{has_engine}{has_stacks} `analyze flame` shows "
        "which.|{has_engine} Record with stacks to see which.]",
        {
            "vLLM": "In vLLM, that is --async-scheduling.",
            "SGLang": "In SGLang, do not pass --disable-overlap-schedule.",
        },
    )
    change = on_host(own, 0) + (without_waits(own) if engine else Change())
    # An upper bound, as only so much can be hidden as an iteration takes on the GPU.
    action = Action("overlap_scheduling", advice, change, is_upper_bound=True)
    times = {"host_ns": (own - scope.blocked).length / turns.height, "idle_ns": _idle_ns(work, own) / turns.height}
    proof = in_iterations(turns, "host_gap_us", "wall_us")
    return Found(times | {"has_syncs": syncs.height > 0}, [proof], action, syncs)
