"""Explain the change in peak memory between two traces, by kind and by module."""

from itertools import permutations, product

import polars as pl

from analyze.analysis.common import outer_join, share
from analyze.analysis.compare.sides import NOTABLE_PEAK_CHANGE
from analyze.known.memory import generic_paths
from analyze.model.vocabulary import MEMORY_KINDS
from analyze.model.words import kind_in_words, percent, sentences, signed_size, size
from analyze.report.model import Report

_NOTABLE_OFFSET = 0.1  # of the change; a kind that exceeds it by more comes with what offsets it
_HELD = {"module": pl.String, "kind": pl.String, "bytes": pl.Int64}
_PHASE_WORDS = {"optimizer": "the optimizer", "data": "data loading", "other": "between backward and the optimizer"}
_delta = pl.col("delta_bytes")


class Peaks:
    """`kinds` and `modules` have rows only if both traces show what held their peaks."""

    def __init__(self, base: Report, new: Report) -> None:
        self._sides = base, new
        self._before, self._after = (side.summary["peak_allocated_bytes"] for side in self._sides)
        held = [_held(side) for side in self._sides]
        if any(rows.is_empty() for rows in held):
            held = [rows.clear() for rows in held]
        self.kinds = _compared(held, "kind")
        base_names, new_names = (_names(side, rows) for side, rows in zip(self._sides, held, strict=True))
        shared = base_names & new_names
        self._names_differ = bool(base_names or new_names) and not shared
        self.modules = _compared([_under(shared, rows) if shared else rows.clear() for rows in held], "module", "kind")

    @property
    def verdict(self) -> str | None:
        """A side whose peak is only a least one can only be known to be the fuller one."""
        if not self._before or self._after is None:
            return None
        change = self._after / self._before - 1
        found = "same" if abs(change) < NOTABLE_PEAK_CHANGE else "higher" if change > 0 else "lower"
        base, new = (
            side.summary["ran_out_of_memory"] or hides_peak(side, other) for side, other in permutations(self._sides)
        )
        return None if (base and found != "lower") or (new and found != "higher") else found

    def sentence(self) -> str | None:
        """For the verdict, if the peak changed notably."""
        return self._in_words() if self.verdict in ("lower", "higher") else None

    def growth(self) -> str | None:
        """For a gate that failed, however small its limit."""
        if not self._before or self._after is None or self._after <= self._before:
            return None
        return sentences(self._in_words(), None if self.kinds.height else "Record both with memory events to see why.")

    def notes(self) -> list[str]:
        notes = [
            f"The peak of {side.title} leaves out the pool of its CUDA graphs, so it may really be higher."
            for side, other in permutations(self._sides)
            if hides_peak(side, other) and self._before and self._after
        ]
        if self.kinds.is_empty():
            return notes
        notes += ["Memory is not compared by module: the traces share no module's name."] * self._names_differ
        for side in self._sides:
            if side.summary["ran_out_of_memory"]:
                notes.append(f"The peak of {side.title} is only what it had reached when it ran out of memory.")
        if any(side.frame("memory_kinds")["inferred_bytes"].sum() for side in self._sides):
            notes.append("For memory that is older than a recording, the kind and the module are inferred.")
        return notes

    def explained(self, lead: str) -> str:
        """`lead` is a sentence about the change, without its full stop."""
        return sentences(f"{lead}{self._causes(self._after - self._before)}.", self._move())

    def _in_words(self) -> str:
        delta = self._after - self._before
        change = f"from {size(self._before)} to {size(self._after)} ({percent(delta / self._before, signed=True)})"
        return self.explained(f"Peak memory {'rose' if delta > 0 else 'fell'} {change}")

    def _causes(self, delta: int) -> str:
        with_it, against = (self.kinds.filter(_delta.sign() * delta * sign > 0) for sign in (1, -1))
        if with_it.is_empty():
            return ""
        kind, kind_delta = with_it.select("kind", _delta).row(0)
        amounts = signed_size(kind_delta)
        places = self.modules.filter(_delta.sign() * delta > 0, kind=kind)
        for module, module_delta in places.head(1).select("module", _delta).rows():
            part = signed_size(module_delta) if abs(module_delta) < abs(kind_delta) else "all"
            amounts += f"; {part} {f'in {module}' if module else 'outside modules'}"
        text = f", most of all through {kind_in_words(kind)} ({amounts})"
        if against.is_empty() or abs(kind_delta) <= (1 + _NOTABLE_OFFSET) * abs(delta):
            return text
        kind, kind_delta = against.select("kind", _delta).row(0)
        return f"{text}, partly offset by {kind_in_words(kind)} ({signed_size(kind_delta)})"

    def _move(self) -> str | None:
        if any(side.summary["ran_out_of_memory"] for side in self._sides):
            return None
        before, after = (
            _PHASE_WORDS.get(side.summary["peak_phase"], side.summary["peak_phase"]) for side in self._sides
        )
        return f"The peak moved from {before} to {after}." if before and after and before != after else None


def hides_peak(side: Report, other: Report) -> bool:
    """Only it replays CUDA graphs, whose activations are in a pool that the allocated peak leaves out."""
    return side.summary["graph_matched_share"] is not None and other.summary["graph_matched_share"] is None


def _held(report: Report) -> pl.DataFrame:
    """With N for each index in a path: what every layer gains would else be lost among as many rows."""
    if report.summary["peak_phase"] is None and not report.summary["ran_out_of_memory"]:
        return pl.DataFrame(schema=_HELD)
    if report.frame("memory_kinds").is_empty():  # `memory_peak` can then be the host's
        return pl.DataFrame(schema=_HELD)
    rows = report.frame("memory_peak")
    return rows.select(generic_paths(rows["module"]), "kind", bytes="live_bytes")


def _names(report: Report, held: pl.DataFrame) -> set[tuple[str, str]]:
    """The modules in which this trace could show each kind: those with a range, and those in which it does."""
    if held.is_empty():
        return set()
    from analyze.analysis.memory.tables import BEFORE_RECORDING  # traces without memory events never load that

    ranged = generic_paths(report.frame("modules")["module"]).drop_nulls().unique()
    named = held.filter(pl.col("module") != BEFORE_RECORDING).select("module", "kind").rows()
    return {*product(ranged, MEMORY_KINDS), *named}


def _under(shared: set[tuple[str, str]], held: pl.DataFrame) -> pl.DataFrame:
    """Each path becomes the nearest that both traces have: a census names modules more finely than ranges do."""

    def nearest(path: str | None, kind: str) -> str | None:
        above = path
        while above and (above, kind) not in shared:
            above = above.rpartition(".")[0]
        return above or path

    paths = [nearest(path, kind) for path, kind in held.select("module", "kind").rows()]
    return held.with_columns(module=pl.Series(paths, dtype=pl.String))


def _compared(held: list[pl.DataFrame], *keys: str) -> pl.DataFrame:
    base, new = pl.col("base_bytes"), pl.col("new_bytes")
    sums = (
        rows.group_by(keys).agg(pl.col("bytes").sum().alias(name))
        for rows, name in zip(held, ("base_bytes", "new_bytes"), strict=True)
    )
    table = outer_join(list(keys), *sums).with_columns(base.fill_null(0), new.fill_null(0))
    table = table.with_columns(delta_bytes=new - base, change=share(new - base, base))
    return table.sort(-_delta.abs(), -new, *keys, nulls_last=True)
