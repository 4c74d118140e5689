"""The stages of a pipeline: their order, and what each spends its step on."""

import polars as pl

from analyze.analysis.common import share
from analyze.analysis.compare.ranks.activities import ACTIVITIES
from analyze.model.layout import ID
from analyze.model.members import members_text


def stages_of(messages: pl.DataFrame, channels: pl.DataFrame) -> pl.DataFrame:
    """`id` and `stage`. The first stage begins with a send, and each later one with a receive from the one before.

    Where a rank on the way has no trace, the place in the group decides.
    """
    between_stages = channels.filter(role="pp").select("id", "channel", "rank", "peer", "place_in_group", "is_receive")
    firsts = messages.select("id", "channel").join(between_stages, on=["id", "channel"], maintain_order="left")
    firsts = firsts.unique("id", keep="first", maintain_order=True)
    receives = dict(firsts.select("rank", "is_receive").rows())
    upstream = dict(firsts.select("rank", "peer").rows())

    def stage(rank: int | None) -> int | None:
        for before in range(len(receives)):
            if rank is None or rank not in receives:
                break
            if not receives[rank]:
                return before
            rank = upstream[rank]
        return None

    by_chain = pl.Series([stage(rank) for rank in firsts["rank"]], dtype=pl.Int64)
    is_known = not by_chain.has_nulls() and by_chain.n_unique() > 1
    return firsts.select(pl.col("id").cast(ID), stage=by_chain if is_known else "place_in_group")


def stage_table(traces: pl.DataFrame, activities: pl.DataFrame, skews: pl.DataFrame) -> pl.DataFrame:
    """The mean of each stage's ranks. `skews` has each trace's `skew_ns` in a step, which is no bubble."""
    time = pl.col("per_step_ns")
    times = {f"{name}_ns": time.filter(pl.col("activity") == name).sum() for name in ACTIVITIES}
    each = activities.group_by("id").agg(**times).join(traces.drop_nulls("stage"), on="id").join(skews, on="id")
    each = each.with_columns((pl.col("bubble_ns") - pl.col("skew_ns")).clip(0)).sort("id")
    stages = each.group_by("stage").agg(pl.col(list(times)).mean(), pl.col("rank").drop_nulls().unique().sort())
    work = pl.sum_horizontal("forward_ns", "backward_ns", "other_ns")
    has_phases = pl.col("forward_ns") + pl.col("backward_ns") > 0
    stages = stages.sort("stage")  # before their mean, whose last digit depends on the order
    return stages.with_columns(
        ranks=pl.Series([members_text(ranks) for ranks in stages["rank"].to_list()], dtype=pl.String),
        bubble_share=share("bubble_ns", work + pl.col("bubble_ns")),
        imbalance=share(work, work.mean()) - 1,
        **{name: pl.when(has_phases).then(name) for name in ("forward_ns", "backward_ns")},
    )


def stage_timeline(traces: pl.DataFrame, stretches: pl.DataFrame, steps: pl.DataFrame) -> pl.DataFrame:
    """The stretches of the last step that all of their traces have."""
    rows = stretches.join(traces.select("id", "stage", "rank"), on="id")
    rows = rows.join(steps.select("id", "step", "slot"), on=["id", "step"])
    rows = rows.with_columns(having=pl.col("id").n_unique().over("slot"))
    rows = rows.filter(pl.col("having") == pl.col("having").max()).filter(pl.col("slot") == pl.col("slot").max())
    start = pl.col("start")
    return rows.with_columns(start_ns=start - start.min(), dur_ns=pl.col("end") - start).sort("stage", "start")
