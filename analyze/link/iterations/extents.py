"""Where on the host one iteration ends and the next begins."""

import polars as pl

from analyze.model.indices import as_index, nullable, stretch_at
from analyze.model.layout import NEVER
from analyze.model.vocabulary import MATRIX_CLASSES

_IS_MATRIX = pl.col("class").is_in(MATRIX_CLASSES)


def iteration_of(times: pl.Series, starts: pl.Series, ends: pl.Series) -> pl.Series:
    """For each moment, which of these stretches it lies in."""
    return nullable(stretch_at(as_index(times), as_index(starts), as_index(ends)))


def with_ends(cores: pl.DataFrame, launched: pl.DataFrame, is_denoising: bool) -> pl.DataFrame:
    """Adds `iteration` and `end`. An iteration ends when its tokens are sampled; what follows prepares the next one."""
    cores = cores.with_row_index("iteration")
    if is_denoising:  # what follows the last iteration is the image's decoder
        return cores.with_columns(end="core_end")
    if cores["has_encoder"].any():  # it reads the prompt, so it is part of the prefill
        cores = cores.with_columns(core_start=pl.when("has_encoder").then("encoder_start").otherwise("core_start"))
    next_start = cores["core_start"].shift(-1, fill_value=NEVER)
    launch_end = pl.col("launch_end")
    lasts = (
        launched.group_by(iteration=iteration_of(launched["launch_start"], cores["core_start"], next_start))
        .agg(
            sampled=launch_end.filter(pl.col("part") == "sampling").max(), computed=launch_end.filter(_IS_MATRIX).max()
        )
        .select("iteration", last=pl.coalesce("sampled", "computed"))
    )
    cores = cores.join(lasts, on="iteration", how="left", maintain_order="left")
    return cores.with_columns(end=pl.min_horizontal(pl.max_horizontal("core_end", "last"), next_start))
