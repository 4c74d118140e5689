"""The iterations of a model that nothing marks, detected by their time step, their layers or their sampling."""

import numpy as np
import polars as pl

from analyze.link.context import Host
from analyze.link.iterations.annotated import STATED
from analyze.link.iterations.extents import iteration_of
from analyze.link.landmarks import time_embeddings
from analyze.model.indices import Index, as_index, exists, take
from analyze.model.layout import look_up
from analyze.model.vocabulary import MATRIX_CLASSES
from analyze.names.serving import shows_diffusion

_MOST_OF_USUAL = 0.9  # iterations of one model differ by less than the rest
_launched, _layer = pl.col("launch_start"), pl.col("layer")
_SPAN = {"core_start": _launched.min(), "core_end": pl.col("launch_end").max()}


def inferred_cores(host: Host, launched: pl.DataFrame, layers: pl.DataFrame) -> tuple[pl.DataFrame, bool]:
    """As `annotated_cores`, with nothing known of the batches; and whether they denoise.

    `earliest` is where the first one could begin. `has_encoder` says that other layers ran since the iteration before.
    """
    work = launched.select("thread", "step", "name_id", "part", "class", "layer_id", "launch_start", "launch_end")
    work = work.with_columns(look_up(layers[name], "layer_id") for name in ("stack", "layer"))
    openings = time_embeddings(launched)
    if len(openings) > 1:
        cores = _from_openings(work, openings)
    else:
        # Layers may be known for only some iterations, and a trace may end before its last one samples.
        by_layers = [_through_layers(work)] if work["layer_id"].count() else []
        cores = max([*by_layers, _up_to_sampling(work)], key=len)
    # Iterations that overlap on the host, as several in one graph do, cannot be timed apart.
    if (cores["core_start"] < cores["core_end"].shift()).any():
        cores = cores.clear()
    cores = _with_whole_calls(cores, host)
    is_outside = iteration_of(work["launch_start"], cores["core_start"], cores["core_end"]).is_null()
    others = work.filter(is_outside).drop_nulls("stack")["launch_start"]
    before = cores["core_end"].shift(fill_value=0)
    next_other = pl.concat([others, others.clear(1)]).gather(others.search_sorted(before)) if cores.height else before
    step_starts = work.group_by("step").agg(earliest=_launched.min())
    cores = (
        cores.with_columns(encoder_start=next_other, has_encoder=(next_other < cores["core_start"]).fill_null(False))
        .join(step_starts, on="step", how="left", nulls_equal=True, maintain_order="left")
        .with_columns(pl.lit(None, dtype).alias(name) for name, dtype in STATED.schema.items())
    )
    return cores, len(openings) > 1 or shows_diffusion(host.trace.names)


def _from_openings(work: pl.DataFrame, openings: Index) -> pl.DataFrame:
    """Each lasts for as long as it repeats the usual iteration. The last one of an image runs on into its decoder."""
    names, lengths = as_index(work["name_id"]), np.diff(openings, append=work.height)
    usual = int(np.argsort(lengths[:-1], kind="stable")[(len(lengths) - 2) // 2])
    example = names[openings[usual] : openings[usual] + lengths[usual]]
    lasts = []
    for opening, length in zip(openings, lengths, strict=True):
        own = names[opening : opening + min(length, len(example))]
        repeats = np.logical_and.accumulate(own == example[: len(own)]).sum()
        lasts.append(opening + (repeats if repeats >= _MOST_OF_USUAL * len(own) else len(own)) - 1)
    return work.select("thread", "step", core_start="launch_start")[openings].with_columns(
        core_end=work["launch_end"].gather(lasts)
    )


def _through_layers(work: pl.DataFrame) -> pl.DataFrame:
    """Through the stack that runs most often, together with those that take turns with it."""
    in_layers, multiplies = work.drop_nulls("stack"), pl.col("class").is_in(MATRIX_CLASSES)
    runs = (
        in_layers.with_columns(turn=(_layer < _layer.shift()).fill_null(False).cum_sum().over("stack"))
        # A compiler puts all layers' writes to a cache last, which looks like another run with no matrix work.
        .filter(multiplies.any().over("stack", "turn") | ~multiplies.any().over("stack"))
        .group_by("stack", "turn")
        .agg(pl.col("thread", "step").first(), **_SPAN, depth=_layer.n_unique(), launches=pl.len())
        .filter(pl.col("depth") == pl.col("depth").max().over("stack"))  # the trace may begin or end inside a run
        .sort("core_start", "stack")
    )
    counts = runs.group_by("stack").agg(pl.col("launches").sum(), turns=pl.len())
    main, *rest = counts.sort("turns", "launches", "stack", descending=True)["stack"]
    turns = runs.filter(stack=main).height

    def takes_turns(stack: str) -> bool:
        both = runs.filter(pl.col("stack").is_in([main, stack]))["stack"]
        return turns > 1 and len(both) == 2 * turns and both.rle_id().n_unique() == len(both)

    stacks = [main, *filter(takes_turns, rest)]
    iterations = runs.filter(pl.col("stack").is_in(stacks)).group_by(pl.int_range(pl.len()) // len(stacks))
    cores = iterations.agg(pl.col("thread", "step").first(), pl.col("core_start").min(), pl.col("core_end").max())
    return cores.select("thread", "step", "core_start", "core_end").sort("core_start")


def _up_to_sampling(work: pl.DataFrame) -> pl.DataFrame:
    samples = pl.col("part") == "sampling"
    landmarks = work.filter(samples | pl.col("class").is_in(["gemm", "attention"]) | _layer.is_not_null())
    turn = (samples.shift(fill_value=False) & ~samples).cum_sum()
    iterations = landmarks.group_by(turn.alias("turn")).agg(
        pl.col("thread", "step").first(),
        **_SPAN,
        is_sampled=samples.any(),
        attentions=((pl.col("part") == "attention") & (pl.col("part").shift() != "attention").fill_null(True)).sum(),
    )
    attentions = pl.col("attentions")
    iterations = iterations.filter("is_sampled", attentions > 0).sort("core_start")
    began_earlier = (pl.col("turn") == 0) & (attentions < _MOST_OF_USUAL * attentions.slice(1).min())
    return iterations.filter(~began_earlier.fill_null(False)).select("thread", "step", "core_start", "core_end")


def _with_whole_calls(cores: pl.DataFrame, host: Host) -> pl.DataFrame:
    """The call of the model holds its stem and its head too."""
    calls = host.modules.calls
    root = calls.outermost(np.ones(len(calls), dtype=bool))
    call = take(root, calls.innermost(as_index(cores["thread"]), as_index(cores["core_start"])))
    is_own = pl.Series(exists(call)) & pl.Series(call).is_unique()
    return cores.with_columns(
        core_start=pl.when(is_own).then(pl.Series(take(calls.start, call))).otherwise("core_start"),
        core_end=pl.max_horizontal(pl.when(is_own).then(pl.Series(take(calls.end, call))), "core_end"),
    ).with_columns(core_end=pl.min_horizontal("core_end", pl.col("core_start").shift(-1)))
