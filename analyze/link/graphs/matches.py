"""What replayed kernels take from the launches that they match, in terms of the trace's own tables."""

from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.link.graphs.choice import choose_fits
from analyze.link.graphs.fits import Fit
from analyze.link.graphs.nodes import Reference, replay_table
from analyze.link.graphs.reference_ops import ReferenceOps
from analyze.link.modules.tree import Module, Tree
from analyze.model.forest import Forest
from analyze.model.indices import Index, as_index, nullable
from analyze.model.layout import ID, Layout, between_equals
from analyze.model.linked import LAUNCHES, LAYERS, MODULES, OPS
from analyze.model.named import NamedTrace
from analyze.model.notices import Notice, notice
from analyze.model.vocabulary import FROM_ORDER
from analyze.model.words import counted
from analyze.names.ranges import range_numbers
from analyze.names.rules import ClassRule
from analyze.names.serving import batch_of

_MATCH = Layout(
    LAUNCHES.only("reference_op_id", "op", "inputs_id", "phase", "line", "has_own_module", "is_across_modules"),
    MODULES.only("module"),
    LAYERS,
    outer_op=(pl.String, "the outermost aten op around its op"),
    has_reference=(pl.Boolean, "it was paired with a reference's launch"),
)


class Matches(NamedTuple):
    trace: NamedTrace  # with the names, inputs and compiled kernels that the references' ops need
    launches: pl.DataFrame  # `_MATCH`, a row for each of the trace's launches
    ops: pl.DataFrame  # `OPS` but for `step`, and with the `launch` row that begins each one's replay
    tree: Tree
    module_source: str | None
    layer_source: str | None
    notices: list[Notice]

    def given_to(self, launches: pl.DataFrame, modules: pl.DataFrame) -> pl.DataFrame:
        """The launches, with their match's op, shapes, phase and module in place of those of the graph's launch."""
        module_ids = dict(zip(modules["module"], range(modules.height), strict=True))
        matched = self.launches.with_columns(
            module_id=pl.Series([module_ids.get(path) for path in self.launches["module"]], dtype=ID)
        )
        has_reference = pl.lit(matched["has_reference"])
        # A kernel that found no pair, in a graph that did, is in its neighbours' phase if they agree.
        phase = _phase(between_equals("matched_phase", "call_id"), pl.col("phase"))
        return launches.with_columns(
            matched["has_reference"], matched["reference_op_id"], matched_phase=matched["phase"]
        ).with_columns(
            *(pl.when(has_reference).then(matched[name]).otherwise(name) for name in ("op", "outer_op", "inputs_id")),
            *(pl.coalesce(matched[name], name) for name in ("module_id", "line", "is_across_modules")),
            phase=pl.when(pl.col("has_reference").any().over("call_id")).then(phase).otherwise("phase"),
            launch_phase="phase",
            has_own_module=pl.col("has_own_module") | matched["has_own_module"].fill_null(False),
        )

    def op_table(self, launches: pl.DataFrame) -> pl.DataFrame:
        """The references' ops, in the step and phase of their replay. The launches are from `given_to`, with steps."""
        replays = launches.select("step", "launch_phase")[self.ops["launch"]]
        return OPS.select(self.ops.hstack(replays).with_columns(phase=_phase(pl.col("phase"), pl.col("launch_phase"))))


def match_graphs(
    trace: NamedTrace, launches: pl.DataFrame, references: list[Reference], rules: list[ClassRule]
) -> Matches:
    replays = _with_hints(replay_table(launches), trace)
    fits = choose_fits(launches, replays, references, rules)
    reference_ops, tables = ReferenceOps(trace), [_MATCH.from_rows([]).with_columns(row=pl.lit(None, ID))]
    tree: Tree = {}
    module_source = layer_source = None
    for (index,), pairs in _pair_table(replays, fits).partition_by("reference", as_dict=True).items():
        linked = references[index].linked
        matched = linked.launches[pairs["reference_row"]].with_columns(
            linked.module(), *linked.layer(), has_reference=True
        )
        # One graph's capture may hold any part of a model, so layers that were inferred from it would count from 0.
        if linked.layer_source == FROM_ORDER and references[index].number is not None:
            matched = matched.with_columns(pl.lit(None, dtype).alias(name) for name, dtype in LAYERS.schema.items())
        matched = matched.with_columns(*reference_ops.add(linked, pairs.with_columns(matched["op_id"])))
        tables.append(_MATCH.select(matched).with_columns(pairs["row"]))
        tree |= {path: Module(*rest) for path, *rest in linked.modules.select("module", "category", "parent").rows()}
        module_source = module_source or linked.module_source
        layer_source = layer_source or (linked.layer_source if matched["layer"].count() else None)

    every = pl.DataFrame({"row": pl.int_range(launches.height, dtype=ID, eager=True)})
    matches = every.join(pl.concat(tables), on="row", how="left", maintain_order="left").drop("row")
    matches = matches.with_columns(pl.col("has_reference").fill_null(False))
    notices = _notices(replays, fits, references)
    return Matches(reference_ops.trace, matches, reference_ops.table(), tree, module_source, layer_source, notices)


def _phase(matched: pl.Expr, of_launch: pl.Expr) -> pl.Expr:
    """The capture of a backward graph alone does not show that it is one, and reads as forward."""
    knows_better = (matched == "forward") & of_launch.is_in(["backward", "recompute", "optimizer"])
    return pl.when(knows_better).then(of_launch).otherwise(matched)


def _with_hints(replays: pl.DataFrame, trace: NamedTrace) -> pl.DataFrame:
    """From the ranges around each replay: an engine's count of `tokens`, and capture's `number` for the graph."""
    name_ids = trace.ranges["name_id"].unique()
    batches = map(batch_of, trace.names.gather(name_ids))
    tokens = pl.Series("hint", [batch.tokens if batch else None for batch in batches], dtype=pl.Int64)
    iterations = trace.ranges.join(pl.DataFrame([name_ids, tokens]).drop_nulls(), on="name_id")
    runs = trace.ranges.filter(pl.col("kind") == "graph_run")

    def around(ranges: pl.DataFrame) -> pl.Series:
        nested = Forest.of(ranges)
        found = nested.innermost(as_index(replays["thread"]), as_index(replays["launch_start"]))
        return nested.spans["hint"].gather(nullable(found))

    numbered = runs.with_columns(hint=range_numbers(trace.names.gather(runs["name_id"])))
    return replays.with_columns(tokens=around(iterations), number=around(numbered))


def _pair_table(replays: pl.DataFrame, fits: list[Fit | None]) -> pl.DataFrame:
    """A row for each matched launch."""
    chosen = [(at, fit) for at, fit in enumerate(fits) if fit]
    counts = [len(fit.pairs) for _, fit in chosen]
    rows = [replays["rows"][at].to_numpy() for at, _ in chosen]

    def each(values: list[int] | list[bool]) -> Index:
        return np.repeat(np.array(values, dtype=np.int64), counts)

    none = [np.empty(0, dtype=np.int64)]
    places = [own[list(fit.pairs)] for own, (_, fit) in zip(rows, chosen, strict=True)]
    return pl.DataFrame(
        {
            "row": nullable(np.concatenate(places or none)),
            "launch": nullable(each([int(own[0]) for own in rows])),
            "reference": each([fit.reference for _, fit in chosen]),
            "reference_row": np.concatenate([fit.reference_rows for _, fit in chosen] or none),
            "has_shapes": each([fit.has_shapes for _, fit in chosen]).astype(bool),
        }
    )


def _notices(replays: pl.DataFrame, fits: list[Fit | None], references: list[Reference]) -> list[Notice]:
    # A capture inside the trace, or one that `capture` kept, claims to fit no graph but its own.
    is_given = any(reference.is_given for reference in references)
    kept = {reference.number for reference in references} - {None}
    is_expected = [is_given or number in kept for number in replays["number"]]
    notices = []
    if unfit := sum(expected and fit is None for expected, fit in zip(is_expected, fits, strict=True)):
        text = (
            f"{unfit:,} of {counted(len(fits), 'graph replay')} did not fit the kernels or shapes of the other trace."
        )
        notices.append(notice("graph_mismatch", text))
    if unsure := sum(fit is not None and not fit.has_shapes for fit in fits):
        text = f"The batch size of {unsure:,} of {counted(len(fits), 'graph replay')} could be any of several captured."
        notices.append(notice("graph_shapes", text))
    return notices
