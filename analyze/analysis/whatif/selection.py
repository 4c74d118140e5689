"""The launches, or the stretches of host time, that a `--gpu` or `--host` option selects."""

import numpy as np
import polars as pl

from analyze.analysis.replay.changes import Change, on_gpu, on_host
from analyze.analysis.replay.work import StepWork
from analyze.model.forest import Forest
from analyze.model.indices import Mask, as_index, exists, is_marked
from analyze.model.intervals import Intervals
from analyze.model.linked import RANGE_LINKS, Linked
from analyze.model.wishes import Rescaling


def rescaled(work: StepWork, wish: Rescaling) -> Change:
    if wish.side == "gpu":
        return on_gpu(work.launches.filter(_launches(work, wish)), wish.factor)
    return on_host(_host_time(work, wish), wish.factor)


def known_names(work: StepWork, selector: str) -> list[str]:
    linked, launches = work.scope.linked, work.launches
    if selector in ("range", "op"):
        tables = [linked.ranges] if selector == "range" else [linked.ops, linked.reference_ops]
        names = pl.concat(linked.names.gather(table["name_id"].unique()) for table in tables)
    elif selector == "module":
        names = linked.modules["module"]
    else:
        names = (launches if launches.height or selector != "class" else linked.ops)[selector].cast(pl.String)
    return names.drop_nulls().unique().sort().to_list()


def _selected(names: pl.Series, wish: Rescaling) -> Mask:
    texts = names.cast(pl.String)
    chosen = [name for name in texts.drop_nulls().unique() if wish.selects(name)]
    return texts.is_in(chosen).fill_null(False).to_numpy()


def _named(linked: Linked, spans: pl.DataFrame, wish: Rescaling) -> Mask:
    return is_marked(_selected(linked.names, wish), as_index(spans["name_id"]))


def _within_named(linked: Linked, spans: pl.DataFrame, wish: Rescaling) -> Mask:
    return exists(Forest(spans).nearest(_named(linked, spans, wish))) if spans.height else np.zeros(0, dtype=bool)


def _modules(linked: Linked, wish: Rescaling) -> Mask:
    """With all that they hold. The tables' spelling with N for each index selects too."""
    chosen: set[str] = set()
    for module, generic, parent in linked.modules.select("module", "generic_path", "parent").rows():
        if parent in chosen or wish.selects(module) or wish.selects(generic):
            chosen.add(module)
    return linked.modules["module"].is_in(list(chosen)).to_numpy()


def _launches(work: StepWork, wish: Rescaling) -> Mask:
    linked, launches = work.scope.linked, work.launches

    def among(marked: Mask, column: str) -> Mask:
        return is_marked(marked, as_index(launches[column]))

    match wish.selector:
        case "class" | "part":
            return _selected(launches[wish.selector], wish)
        case "kernel":
            return _selected(launches["kernel"], wish) | _selected(launches["name"], wish)
        case "module":
            return among(_modules(linked, wish), "module_id")
        case "op":
            in_reference = among(_within_named(linked, linked.reference_ops, wish), "reference_op_id")
            return among(_within_named(linked, linked.ops, wish), "op_id") | in_reference
        case "range":
            ranges = _within_named(linked, linked.ranges, wish)
            found: Mask = np.logical_or.reduce([among(ranges, link) for link in RANGE_LINKS])
            return found
    return np.ones(launches.height, dtype=bool)


def _host_time(work: StepWork, wish: Rescaling) -> Intervals:
    """A class, a part or a kernel has no host time but that of launching it."""
    linked = work.scope.linked

    def in_modules(table: pl.DataFrame) -> Intervals:
        is_chosen = is_marked(_modules(linked, wish), as_index(table["module_id"]))
        return Intervals.of(table.select("start", "end").filter(is_chosen))

    match wish.selector:
        case "all":
            return work.host_time
        case "module":
            return in_modules(linked.module_calls) | in_modules(linked.ops)  # backward has ops, and no calls
        case "op" | "range":
            spans = linked.ops if wish.selector == "op" else linked.ranges
            return Intervals.of(spans.select("start", "end").filter(_named(linked, spans, wish)))
        case "class" if not work.scope.has_gpu:
            return Intervals.of(linked.ops.filter(_selected(linked.ops["class"], wish)))
    return work.leading_to(work.launches.filter(_launches(work, wish)))
