"""Find impossible times, so that one bad record cannot stretch the window."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from analyze.model.layout import in_order
from analyze.model.notices import notice
from analyze.model.trace import Trace
from analyze.model.words import number

Faults = Counter[str]  # how often each impossible thing was found, keyed by its description

_ON_HOST = ("ops", "ranges", "frames", "calls", "overhead")
_MICROSECOND, _SECOND = 10**3, 10**9
_NEARLY_NOTHING = 3 * _MICROSECOND  # a kernel that takes this long at one time can take under 1 µs at another
_STRAY_DISTANCE = 3600 * _SECOND  # no recording pauses for an hour
_LONGEST_KERNEL = 24 * 3600 * _SECOND
# An event may outlast the last start by a minute, or by ten times the trace's span, before it counts as never ending.
_OVERHANG = 60 * _SECOND
_OVERHANG_SPANS = 10
_OVERRUN_SLACK = 100_000  # kernels on one stream do overlap, by a few microseconds
# A far-off group of events is a second recording, not strays, with over this many and this share of the largest's.
_RECORDING_EVENTS = 100
_RECORDING_SHARE = 1 / 20

_start, _end = pl.col("start"), pl.col("end")


class _Period(NamedTuple):
    """From the first to the last plausible start."""

    first: int
    last: int

    @property
    def is_placed(self) -> pl.Expr:
        return _start.is_between(self.first, self.last).fill_null(False)

    @property
    def is_runaway(self) -> pl.Expr:
        return _end > self.last + max(_OVERHANG, _OVERHANG_SPANS * (self.last - self.first))

    def faults(self, spans: pl.DataFrame) -> tuple[int, ...]:
        """Spans with an impossible start, a runaway duration, and a negative or missing one."""
        has_no_length = (_end < _start).fill_null(True)
        return spans.select(
            misplaced=(~self.is_placed).sum(),
            runaway=(self.is_placed & self.is_runaway).sum(),
            no_length=(self.is_placed & has_no_length).sum(),
        ).row(0)


def settle_times(trace: Trace, importer_faults: Faults) -> Trace:
    """Host events with no usable start go. GPU events all stay; one with no usable start gets a null."""
    faults = importer_faults.copy()
    period = _plausible_period(trace)
    sound_end = pl.when(period.is_placed & ~period.is_runaway).then(_end).max()
    latest_end = max(spans.select(sound_end).item() or period.last for spans in _span_tables(trace))
    tables: dict[str, Any] = {name: _settle_host(getattr(trace, name), period, latest_end, faults) for name in _ON_HOST}
    memory = trace.memory.filter(period.is_placed & pl.col("change").is_not_null())
    tables["lines"] = _settle_lines(trace.lines, period, faults)
    tables["out_of_memory"] = trace.out_of_memory.filter(_start.is_not_null())
    faults["failed allocations with no usable time, left out"] = trace.out_of_memory["start"].null_count()
    settled = replace(trace, **tables, gpu=_settle_gpu(trace.gpu, period, faults), memory=memory)
    faults["memory records with no usable time or size, left out"] = trace.memory.height - settled.memory.height
    faults["kernels that outlast later ones on their own stream, kept as recorded"] = _overruns(settled.gpu)
    found = [f"{what} ({number(count)})" for what, count in faults.items() if count > 0]
    if not found:
        return settled
    return replace(settled, notices=[*trace.notices, notice("bad_time", f"Impossible times: {'; '.join(found)}.")])


def _span_tables(trace: Trace) -> list[pl.DataFrame]:
    return [getattr(trace, name) for name in (*_ON_HOST, "gpu")]


def _settle_host(spans: pl.DataFrame, period: _Period, latest_end: int, faults: Faults) -> pl.DataFrame:
    misplaced, runaway, no_length = period.faults(spans)
    faults["events with a negative or missing duration, taken as 0"] += no_length
    faults["host events with a zero or far-off start, left out"] += misplaced
    faults["host events with a runaway duration, ended with the trace"] += runaway
    if not (misplaced or runaway or no_length):
        return spans
    end = pl.when(period.is_runaway).then(latest_end).otherwise(_end)
    return spans.filter(period.is_placed).with_columns(end=pl.max_horizontal(_start, end))


def _settle_lines(lines: pl.DataFrame, period: _Period, faults: Faults) -> pl.DataFrame:
    """In order on each thread, and each ended by the next. Those with impossible times go."""
    if lines.is_empty():
        return lines
    is_near = _start.is_between(period.first - _STRAY_DISTANCE, period.last + _STRAY_DISTANCE)
    sound = lines.filter(is_near, _end >= _start, _end - _start < _LONGEST_KERNEL).sort("thread", "start", "end")
    faults["lines of code with an impossible start or duration, left out"] = lines.height - sound.height
    sound = sound.filter(_end > _start)
    return sound.with_columns(end=pl.min_horizontal(_end, _start.shift(-1).over("thread"))).filter(_end > _start)


def _settle_gpu(events: pl.DataFrame, period: _Period, faults: Faults) -> pl.DataFrame:
    dur = pl.col("dur")
    misplaced, runaway, no_length = period.faults(events)
    faults["events with a negative or missing duration, taken as 0"] += no_length
    faults["GPU events with a zero or far-off start, counted but not on the timeline"] += misplaced
    faults["GPU events with a runaway duration, taken as 0"] += runaway
    faults["kernels that last no time"] += _timeless(events.filter(period.is_placed, kind="kernel"))
    never_ends = (period.is_placed & period.is_runaway) | (dur > _LONGEST_KERNEL)
    return events.with_columns(
        start=pl.when(period.is_placed).then(_start),
        dur=pl.when(never_ends).then(0).otherwise(dur.fill_null(0).clip(0)),
    ).with_columns(end=_start + dur)


def _timeless(kernels: pl.DataFrame) -> int:
    """Old profilers round down to microseconds. There 0 is impossible only for a kernel that otherwise runs long."""
    dur = pl.col("dur")
    is_rounded = (dur % _MICROSECOND == 0).all()
    is_long = dur.filter(dur > 0).min().over("name_id", "blocks") > _NEARLY_NOTHING
    return kernels.filter(dur == 0, ~is_rounded | is_long).height if 0 in kernels["dur"] else 0


def _plausible_period(trace: Trace) -> _Period:
    """The trace's body: a few events far away from it are strays."""
    starts = np.concatenate([table["start"].drop_nulls().to_numpy() for table in (*_span_tables(trace), trace.memory)])
    positive = starts[starts > 0]
    if not len(positive):
        return _Period(0, 0)
    positive.sort()
    groups = np.split(positive, np.flatnonzero(np.diff(positive) > _STRAY_DISTANCE) + 1)
    largest = max(map(len, groups))
    enough = min(largest / 2, max(_RECORDING_EVENTS, largest * _RECORDING_SHARE))
    body = [group for group in groups if len(group) > enough]
    first, last = int(body[0][0]), int(body[-1][-1])
    counts_from_zero = first <= max(last - first, _SECOND)  # then a start of 0 is real, and not a clamped one
    return _Period(0 if counts_from_zero else first, last)


def _overruns(gpu: pl.DataFrame) -> int:
    # A graph's branches run side by side under one correlation id and can be filed under one stream.
    kernels = gpu["kind", "device", "stream", "start", "end", "correlation"].filter(_start.is_not_null(), kind="kernel")
    kernels = in_order(kernels, "device", "stream", "start")
    device, stream, launch = pl.col("device"), pl.col("stream"), pl.col("correlation")
    same_stream = (device == device.shift(-1)) & (stream == stream.shift(-1))
    covers_next = (_end > _end.shift(-1) + _OVERRUN_SLACK) & launch.ne_missing(launch.shift(-1))
    return kernels.filter(same_stream & covers_next).height
