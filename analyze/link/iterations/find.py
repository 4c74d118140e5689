"""The steps of finding iterations, in order."""

import polars as pl

from analyze.link.context import Host
from analyze.link.iterations import Iterations
from analyze.link.iterations.annotated import annotated_cores
from analyze.link.iterations.extents import iteration_of, with_ends
from analyze.link.iterations.inferred import inferred_cores
from analyze.link.iterations.sizes import regenerates, with_sizes
from analyze.link.iterations.slots import waits_for_requests, with_slots
from analyze.link.steps.slots import with_orphans
from analyze.model.intervals import Intervals
from analyze.model.linked import ITERATIONS
from analyze.model.notices import Notice, notice
from analyze.model.vocabulary import FROM_ANNOTATIONS, FROM_OPS_AND_KERNELS
from analyze.model.words import counted
from analyze.names.serving import engine_of


def find_iterations(host: Host, launches: pl.DataFrame, layers: pl.DataFrame, unrecorded: Intervals) -> Iterations:
    """The launches need their `part` and `layer_id`."""
    trace, launched = host.trace, launches.drop_nulls("launch_start")
    engine = engine_of(trace.names)
    cores = annotated_cores(trace, engine)
    is_annotated, is_denoising = cores.height > 0, False
    notices: list[Notice] = []
    if is_annotated:
        cores, notices = _with_work(cores, launched, has_gpu=launches.height > 0)
    else:
        cores, is_denoising = inferred_cores(host, launched, layers)
    if cores.is_empty():
        none = Iterations.none(launches)
        return none._replace(engine=engine, is_serving=True, notices=notices) if is_annotated else none

    cores = with_ends(cores, launched, is_denoising)
    work = launched.with_columns(iteration=iteration_of(launched["launch_start"], cores["core_start"], cores["end"]))
    cores = with_sizes(cores, work, trace.inputs, is_denoising)
    is_serving = not is_denoising and bool(
        is_annotated or engine or (cores["kind"] == "decode").any() or regenerates(cores)
    )
    if not (is_serving or is_denoising):
        return Iterations.none(launches)  # a loop over batches, which generates nothing

    table = with_slots(cores, launches, unrecorded)
    table = table.with_columns(step=host.steps.at(table["thread"].to_numpy(), table["model_start"].to_numpy()))
    own = launches.select("start", "launch_start").with_columns(
        iteration=iteration_of(launches["launch_start"], table["start"], table["end"])
    )
    source = FROM_ANNOTATIONS if is_annotated else FROM_OPS_AND_KERNELS
    of_launches = with_orphans(own, table, "iteration")
    found = Iterations(ITERATIONS.select(table), of_launches, source, None, is_serving, notices)
    if not (engine and is_serving):
        return found
    steps = host.steps.steps
    return found._replace(engine=engine, no_requests=waits_for_requests(table, steps[0].start, steps[-1].end))


def _with_work(cores: pl.DataFrame, launched: pl.DataFrame, has_gpu: bool) -> tuple[pl.DataFrame, list[Notice]]:
    """An engine also marks the turns in which it has nothing to run."""
    cores = cores.filter(pl.col("requests").ne_missing(0))
    if not has_gpu or cores.is_empty():
        return cores, []
    next_start = cores["core_start"].shift(-1).fill_null(cores["core_end"])
    times = launched["launch_start"]
    kept = cores.filter(times.search_sorted(next_start) > times.search_sorted(cores["core_start"]))
    if kept.height == cores.height:
        return kept, []
    text = f"{counted(cores.height - kept.height, 'annotated iteration')} launched no GPU work."
    return kept, [notice("empty_iteration", text)]
