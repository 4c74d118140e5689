"""The time that each iteration costs, and the time between two in which a server had nothing to do."""

import polars as pl

from analyze.link.iterations.extents import iteration_of
from analyze.link.unrecorded import after_waiting, main_stream
from analyze.model.intervals import Intervals
from analyze.model.vocabulary import MATRIX_CLASSES

_LONGEST_TURNAROUND_NS = 50_000_000  # no scheduler takes this long to start a prompt that is waiting
_start, _end, _launched = pl.col("start"), pl.col("end"), pl.col("launch_start")


def with_slots(cores: pl.DataFrame, launches: pl.DataFrame, unrecorded: Intervals) -> pl.DataFrame:
    """Adds the rest of `ITERATIONS`, but for the step."""
    columns = ("device", "stream", "kind", "class", "layer_id", "start", "end", "launch_start", "launch_end")
    work = launches.select(columns).drop_nulls("start")

    def within(starts: pl.Series) -> pl.DataFrame:
        return work.with_columns(iteration=iteration_of(work["launch_start"], starts, cores["end"]))

    def joined(sums: pl.DataFrame) -> pl.DataFrame:
        return cores.join(sums, on="iteration", how="left", maintain_order="left")

    is_model = pl.col("class").is_in(MATRIX_CLASSES) | pl.col("layer_id").is_not_null()
    cores = joined(
        within(cores["core_start"])
        .group_by("iteration")
        .agg(
            gpu_end=_end.max(),
            model_start=_launched.filter(is_model).min(),
            model_end=pl.col("launch_end").filter(is_model).max(),
        )
    ).with_columns(
        pl.col("model_start", "model_end").fill_null(pl.col("core_start")),
        slot_end=pl.max_horizontal("end", "gpu_end").cum_max(),
    )
    cores = _with_starts(cores)

    own = within(cores["start"])
    cores = joined(main_stream(own.drop_nulls("iteration")).group_by("iteration").agg(first_work=_start.min()))
    # The first iteration may run behind work that was launched before it, whether the file has that or not.
    earlier = own.filter(pl.col("iteration").is_null() & (_start < pl.lit(cores["first_work"][0], pl.Int64)))
    backlog = pl.min_horizontal(pl.lit(earlier["end"].max() or 0, pl.Int64), "first_work")
    ready = pl.max_horizontal(_start, pl.col("slot_end").shift().fill_null(backlog))
    starts = cores.select(pl.when("follows").then(pl.col("slot_end").shift()).otherwise(ready)).to_series()
    cores = cores.with_columns(slot_start=after_waiting(unrecorded, starts, cores["first_work"]))
    return cores.with_columns(slot_start=pl.min_horizontal("slot_start", "slot_end"))


def _with_starts(cores: pl.DataFrame) -> pl.DataFrame:
    """Requests that are generating wait for the next iteration, so all the time until then is that one's."""
    is_awaited = pl.col("kind").is_in(["decode", "mixed"]).fill_null(False)
    is_denoising = pl.col("kind").eq_missing("denoise")
    is_prompt = pl.col("core_start") - pl.col("slot_end").shift() <= _LONGEST_TURNAROUND_NS
    is_next_image = is_denoising & pl.col("has_encoder")
    follows = (is_awaited | is_prompt) & ~is_next_image & (pl.col("iteration") > 0)
    is_near = (pl.col("core_start") - pl.col("earliest")).is_between(0, _LONGEST_TURNAROUND_NS)
    opens_early = (pl.col("iteration") == 0) & is_near & ~is_denoising
    return cores.with_columns(follows=follows).with_columns(
        start=pl.when("follows").then(_end.shift()).when(opens_early).then("earliest").otherwise("core_start")
    )


def waits_for_requests(iterations: pl.DataFrame, first: int, last: int) -> Intervals:
    """Before, between and after the iterations of a trace that runs from `first` to `last`."""
    done = pl.concat([pl.Series([first]), iterations["slot_end"]])
    begun = pl.concat([iterations["start"], pl.Series([last])])
    return Intervals.of(pl.DataFrame({"start": done, "end": begun}).filter(_end - _start > _LONGEST_TURNAROUND_NS))
