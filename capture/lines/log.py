"""The moments at which one thread went from line to line, less those inside hot loops."""

import sys
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from time import perf_counter_ns

from ..dynamo import call_uncompiled
from .sites import Sites, base_of_site

# Events between two looks for a hot loop: enough to see its usual branches, at a cost of about 0.2 ms.
SAMPLE = 512
# Under the profiler, no line that launches a kernel is done this soon.
_CHEAP_NS = 3_000
# What a sample has fewer times may lie before or after the loop.
_LEAST_REPEATS = 3
_FIELDS = 3  # of an event in the sample: its cause, the site that runs from then on, and the time


class Log:
    """An event's cause is the site of a line that begins, or the base of code that is left or resumed.

    In a hot loop, the cheap causes are `muted`. The first cause that is not the loop's brings them back, and `unmute`
    is told which they were. `on_stored` is told by how many moments the log has grown.
    """

    def __init__(self, sites: Sites, unmute: Callable[[set[int]], None], on_stored: Callable[[int], None]) -> None:
        self.thread = threading.get_native_id()
        self.muted: set[int] = set()
        self._in_loop: set[int] = set()
        self._sample: list[int] = []
        self._sites, self._times = array("q"), array("q")
        self._numbering, self._unmute, self._on_stored = sites, unmute, on_stored

    def note(self, cause: int, site: int) -> None:
        if self._in_loop and cause not in self._in_loop:
            call_uncompiled(self._leave_loop)
        sample = self._sample
        sample += (cause, site, perf_counter_ns())
        if len(sample) >= SAMPLE * _FIELDS:
            call_uncompiled(self._end_sample)

    def moments(self) -> Iterator[tuple[int, int]]:
        """Each time, and the site that runs from then on."""
        yield from zip(self._times, self._sites, strict=False)
        yield from zip(self._sample[2::_FIELDS], self._sample[1::_FIELDS], strict=False)

    def _leave_loop(self) -> None:
        muted, self.muted, self._in_loop = self.muted, set(), set()
        self._unmute(muted)
        self._store_sample()  # or the next look would take the lines from here on for part of that loop

    def _store_sample(self) -> tuple[list[int], list[int]]:
        sample, self._sample = self._sample, []
        times = sample[2::_FIELDS]
        self._sites.extend(sample[1::_FIELDS])
        self._times.extend(times)
        self._on_stored(len(times))
        return sample[::_FIELDS], times

    def _end_sample(self) -> None:
        causes, times = self._store_sample()
        if times[-1] - times[0] < SAMPLE * _CHEAP_NS:
            self._mute_loop(causes, times)

    def _mute_loop(self, causes: list[int], times: list[int]) -> None:
        repeated = {cause for cause, count in Counter(causes).items() if count >= _LEAST_REPEATS}
        slow = {cause for cause, start, end in zip(causes, times, times[1:], strict=False) if end - start > _CHEAP_NS}
        # A function with a line that is still noted must be seen to return, or that line would seem to go on.
        cheap = repeated - slow - set(map(base_of_site, slow & repeated))
        if not cheap:
            return
        self.muted |= cheap
        self._in_loop |= repeated
        # What runs unseen from now on lies within a frame whose return will be seen, and that is not returning now.
        site = self._numbering.innermost(sys._getframe(), passing=self.muted | {causes[-1]})
        if site in self.muted:  # the loop's first line, so that it is the same each time
            site = min(line for line in self.muted if base_of_site(line) == base_of_site(site))
        self._sites.append(site)
        self._times.append(perf_counter_ns())
