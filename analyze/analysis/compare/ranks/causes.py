"""Where each straggler loses its time, against the ranks that keep pace."""

from math import ceil

import polars as pl

from analyze.analysis.common import share, summable
from analyze.analysis.compare.ranks.job import Job
from analyze.analysis.compare.ranks.rank import gathered
from analyze.analysis.compare.ranks.stragglers import Stragglers
from analyze.model.layout import first_that_holds
from analyze.model.vocabulary import FOR_THE_HOST, IDLE_PREFIX, OUTSIDE_OPS

LATE_START = "entering the step late"
_MOST_PEERS = 32  # of a stage; the median of more would hardly differ
_EXPLAINS = 0.7  # of the loss; a place with less is only one of several
_WORTH_NAMING = 0.25  # of the loss, for the place that has most
_WORTH_LISTING = 0.1  # of the loss
_MOST_PLACES = 12  # for each straggler
_KINDS = ("range", "module", "line", "op", "kernel")  # from the outside in, where their times are equal
_MEANS = ("per_step_ns", "usual_ns")
_own, _others, _delta = pl.col("per_step_ns"), pl.col("others_ns"), pl.col("delta_ns")


class Causes:
    """`places` has each straggler's `per_step_ns`, `others_ns` and `delta_ns` by place, and then by activity.

    `table` is that of the stragglers with `activity`, `group`, `excess_ns`, `cause`, `place`, `slowdown` and
    `has_shapes`.
    """

    def __init__(self, job: Job, stragglers: Stragglers) -> None:
        self._job = job
        self._peers = _peers(job.traces, stragglers)
        members = pl.concat([self._peers["member"], self._peers["peer"]]).unique()
        self._ranks = job.roster.having(members)
        self._weights = job.steps.group_by("id", "member").agg(steps=pl.len(), scale=pl.col("scale").first())
        self._stragglers = stragglers.table

        activities = self._compared(self._with_job_times(gathered(self._ranks, "activities")), "activity", "group")
        on_gpu = (pl.col("group") == "class") & any(rank.devices for rank in self._ranks.values())
        activities = activities.filter((_own.abs() >= 1) | (_others.abs() >= 1)).with_columns(
            side=pl.when(on_gpu).then(pl.lit("gpu")).when(pl.col("activity") != LATE_START).then(pl.lit("host"))
        )
        worst = activities.filter(pl.col("activity") != "communication").unique("member", keep="first")
        worst = worst.select("member", "activity", "group", "side", excess_ns=_delta)
        table = stragglers.table.join(worst, on="member", how="left", maintain_order="left")

        places = self._compared(gathered(self._ranks, "places"), "side", "kind", "place").filter(_delta > 0)
        places = places.join(
            table.select("member", "side", loss_ns=pl.max_horizontal("cost_ns", "excess_ns")),
            on=["member", "side"],
            maintain_order="left",
        )
        listed = places.filter(
            _delta >= _WORTH_LISTING * pl.col("loss_ns"), pl.int_range(pl.len()).over("member") < _MOST_PLACES
        )
        as_places = activities.with_columns(kind=pl.lit("activity"), place="activity")
        self.places = pl.concat([listed, as_places], how="diagonal")
        for more in (_place_names(places), self._slowdowns()):
            table = table.join(more, on="member", how="left", maintain_order="left")
        is_late, is_gpu = pl.col("activity") == LATE_START, pl.col("side") == "gpu"
        is_slower = is_gpu & (pl.col("like_delta_ns") >= _EXPLAINS * pl.col("excess_ns"))
        cause = first_that_holds((is_late, "late_start"), (is_slower, "slower_kernels"), (is_gpu, "gpu_work"))
        self.table = table.with_columns(cause=pl.coalesce(cause, "side"), slowdown=pl.when(is_slower).then("slowdown"))

    def _with_job_times(self, activities: pl.DataFrame) -> pl.DataFrame:
        """What only the whole job shows: the late start, and how much of the communication held the rank."""
        means = self._job.steps.group_by("id").agg(pl.col("late_ns", "held_ns", "skew_ns").mean())
        exposed = activities.filter(activity="communication").select("id", exposed=_own)
        means = means.join(exposed, on="id", how="left").filter(pl.col("id").is_in(list(self._ranks)))
        skew, exposed_ns = pl.col("skew_ns"), pl.col("exposed").fill_null(0)
        unheld = (exposed_ns - pl.col("held_ns") - skew).clip(0)
        has_gpu = any(rank.devices for rank in self._ranks.values())
        on_host = (FOR_THE_HOST, "idle") if has_gpu else (OUTSIDE_OPS, "other")
        skew_on_gpu = pl.min_horizontal(skew, exposed_ns)
        changes = {
            (LATE_START, "other"): pl.col("late_ns"),
            ("communication", "class"): -unheld - skew_on_gpu,
            (f"{IDLE_PREFIX}communication", "idle"): skew_on_gpu - skew,
            on_host: unheld,
        }
        added = (
            means.select("id", activity=pl.lit(activity), group=pl.lit(group), **dict.fromkeys(_MEANS, time))
            for (activity, group), time in changes.items()
        )
        renamed = activities.with_columns(pl.col("activity").replace(f"{IDLE_PREFIX}host", FOR_THE_HOST))
        return pl.concat([renamed, *added], how="diagonal_relaxed")

    def _of_members(self, rows: pl.DataFrame, keys: tuple[str, ...]) -> pl.DataFrame:
        """The mean over each rank's files."""
        weight = pl.col("scale") * pl.col("steps") / pl.col("steps").sum().over("member")
        weights = self._weights.select("id", "member", weight=weight)
        return (
            rows.join(weights, on="id").group_by("member", *keys).agg(summable(pl.col(_MEANS) * pl.col("weight")).sum())
        )

    def _compared(self, rows: pl.DataFrame, *keys: str) -> pl.DataFrame:
        """A rank that lacks a row has none of that time. Of a peer that is late at times, the usual steps count."""
        rows = self._of_members(rows, keys)
        is_straggler = pl.col("member").is_in(self._stragglers["member"].implode())
        as_peer = rows.select(*keys, peer="member", time=pl.when(is_straggler).then("usual_ns").otherwise(_own))
        circles = self._peers.select("circle", "peer").unique()
        everyone = circles.join(as_peer.select(keys).unique(), how="cross")
        others = (
            everyone.join(as_peer, on=["peer", *keys], how="left", nulls_equal=True)
            .group_by("circle", *keys)
            .agg(others_ns=pl.col("time").fill_null(0).median())
        )
        compared = self._peers.select("member", "circle").unique().join(others, on="circle")
        compared = compared.join(rows, on=["member", *keys], how="left", nulls_equal=True).with_columns(
            _own.fill_null(0)
        )
        return compared.with_columns(delta_ns=_own - _others).sort("member", -_delta.round(), _own, *keys)

    def _slowdowns(self) -> pl.DataFrame:
        """How much longer the kernels take that run as often, and on the same shapes, as on the other ranks.

        The median counts, so that one kernel whose time depends on its data does not look like a weak GPU.
        """
        kernels = gathered(self._ranks, "kernels").join(self._weights.select("id", "scale"), on="id")
        kernels = kernels.with_columns((pl.col("launches") * pl.col("scale")).round(1))
        alike = self._compared(kernels, "kernel", "shapes", "blocks", "launches").filter(_own > 0, _others > 0)
        ratio = share(_delta, _others)
        middle = ratio.filter(_others.cum_sum() >= _others.sum() / 2).first()
        return (
            alike.sort(ratio, maintain_order=True)
            .group_by("member")
            .agg(slowdown=middle, like_delta_ns=middle * _others.sum(), has_shapes=pl.col("shapes").count() > 0)
        )


def _peers(traces: pl.DataFrame, stragglers: Stragglers) -> pl.DataFrame:
    """Each straggler's `member` with each `peer`. Those with the same peers share a `circle`.

    Peers keep pace, in the same stage if any there do. Where all ranks are late in turn, all are peers.
    """
    stages = traces.filter(pl.col("member").is_in(stragglers.judged.implode())).unique("member", keep="first")
    stages = stages.select("member", circle=pl.col("stage").fill_null(-1)).sort("member")
    is_straggler = pl.col("member").is_in(stragglers.table["member"].implode())
    on_pace = stages.filter(~is_straggler | is_straggler.all())
    pairs = [
        pl.DataFrame(schema={"member": stages["member"].dtype, "circle": pl.Int64, "peer": stages["member"].dtype})
    ]
    for (circle,), late in stages.filter(is_straggler).group_by("circle"):
        peers = on_pace.filter(circle=circle) if circle in on_pace["circle"] else on_pace
        chosen = peers.gather_every(ceil(peers.height / _MOST_PEERS)).select(peer="member")
        pairs.append(late.join(chosen, how="cross"))
    return pl.concat(pairs)


def _place_names(places: pl.DataFrame) -> pl.DataFrame:
    """Of each kind, the smallest place that has most of the loss, from the outside in."""
    places = places.filter(_delta.max().over("member") >= _WORTH_NAMING * pl.col("loss_ns"))
    most = pl.min_horizontal(_delta.max().over("member"), "loss_ns")
    depth = pl.col("kind").cast(pl.Enum(_KINDS))
    # Of places with equal times, the longer name is the inner one: a module's path holds its parent's.
    by_size = places.filter(_delta >= _EXPLAINS * most).sort(
        _own.round(), -pl.col("place").str.len_chars().cast(pl.Int64), "place"
    )
    smallest = by_size.unique(["member", "kind"], keep="first", maintain_order=True)
    smallest = smallest.filter((pl.col("kind") != "kernel") | (pl.len().over("member") == 1))
    return (
        smallest.sort(-_own.round(), depth)
        .group_by("member")
        .agg(pl.col("place").unique(maintain_order=True).str.join(" > "))
    )
