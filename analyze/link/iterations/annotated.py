"""The iterations that a serving engine marks."""

import polars as pl

from analyze.model.layout import Layout, look_up
from analyze.model.linked import BATCH
from analyze.model.named import NamedTrace
from analyze.names.serving import batch_of

STATED = Layout(
    BATCH,
    prompts=(pl.Int64, "the requests in their prompt, where the range leaves out the tokens of the others"),
    prompt_tokens=(pl.Int64, "their tokens"),
)


def annotated_cores(trace: NamedTrace, engine: str | None) -> pl.DataFrame:
    """`thread`, `core_start`, `core_end` and `STATED`. Nested ranges are one iteration; the outermost knows best."""
    name_ids = trace.ranges["name_id"].unique()
    batches = zip(name_ids, (batch_of(name, engine) for name in trace.names.gather(name_ids)), strict=True)
    stated = {name_id: batch for name_id, batch in batches if batch is not None}
    known = STATED.from_rows(stated.values()).with_columns(name_id=pl.Series(list(stated), dtype=name_ids.dtype))
    ranges = trace.ranges.select("name_id", "thread", "start", "end").join(known, on="name_id")
    # Ranks that were merged into one file run the same iterations, a little apart.
    process = look_up(trace.processes, "thread")
    ranges = ranges.filter(process == process.mode().min())
    opens = (pl.col("start") >= pl.col("end").cum_max().shift()).fill_null(True)
    return (
        ranges.sort("start", -pl.col("end"), "name_id")
        .group_by(opens.cum_sum().alias("iteration"), maintain_order=True)
        .agg(
            pl.col("thread").first(),
            pl.col(STATED.fields).drop_nulls().first(),
            core_start=pl.col("start").min(),
            core_end=pl.col("end").max(),
        )
        .drop("iteration")
        .with_columns(earliest=pl.col("core_start"), has_encoder=False)
    )
