"""The moments at which one thread went from line to line, less those inside hot loops."""

import sys
import threading
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import median_low
from time import perf_counter_ns

from ..dynamo import call_uncompiled
from .sites import NO_SITE, Sites, base_of_site

# Events between two looks for a hot loop: enough to see its usual branches, and each loop pays for one look.
SAMPLE = 256
# Under the profiler, no line that launches a kernel is done this soon.
_CHEAP_NS = 3_000
# An op on the CPU can be, but its line takes over this many times what one that does nothing takes to be noted.
_CHEAP_FACTOR = 3
_TICK_NS = 100  # of the clock on Windows, where two events can have the same time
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
        self._loop_site = NO_SITE  # that gets the loop's time
        self._samples_in_loop = 0
        self._shortest_ns = _CHEAP_NS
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

    def add(self, site: int, time: int) -> None:
        """A moment that is no event, and is later than all so far."""
        self._store_sample()
        self._sites.append(site)
        self._times.append(time)

    def is_in_loop(self, site: int) -> bool:
        return site == self._loop_site or site in self.muted

    def moments(self) -> Iterator[tuple[int, int]]:
        """Each time, and the site that runs from then on."""
        yield from zip(self._times, self._sites, strict=False)
        yield from zip(self._sample[2::_FIELDS], self._sample[1::_FIELDS], strict=False)

    def _unmute_all(self) -> None:
        muted, self.muted, self._in_loop = self.muted, set(), set()
        self._unmute(muted)

    def _leave_loop(self) -> None:
        self._unmute_all()
        self._samples_in_loop = 0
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
        if self.muted:
            # The lines that are left may only have seemed slow. Look at all again, ever more rarely.
            self._samples_in_loop += 1
            if self._samples_in_loop.bit_count() == 1:
                self._unmute_all()
        elif times[-1] - times[0] < SAMPLE * _CHEAP_NS:
            self._mute_loop(causes, times)

    def _cheap_among(self, lengths: dict[int, list[int]]) -> set[int]:
        """`lengths` has, for each cause that is repeated, how long it was until the next event."""
        long_runs = {cause: sum(length > _CHEAP_NS for length in own) for cause, own in lengths.items()}
        if any(0 < count < _LEAST_REPEATS for count in long_runs.values()):
            return set()  # an interrupt or a launch? Another sample may tell
        usual = {cause: median_low(own) for cause, own in lengths.items()}
        self._shortest_ns = min([self._shortest_ns, *usual.values()])
        limit = _CHEAP_FACTOR * max(self._shortest_ns, _TICK_NS)
        slow = {cause for cause in lengths if long_runs[cause] or usual[cause] > limit}
        # A function with a line that is still noted must be seen to return, or that line would seem to go on.
        return lengths.keys() - slow - set(map(base_of_site, slow))

    def _mute_loop(self, causes: list[int], times: list[int]) -> None:
        lengths: defaultdict[int, list[int]] = defaultdict(list)
        for cause, start, end in zip(causes, times, times[1:], strict=False):
            lengths[cause].append(end - start)
        repeated = {cause: own for cause, own in lengths.items() if len(own) >= _LEAST_REPEATS}
        cheap = self._cheap_among(repeated)
        if not cheap or causes[-1] not in repeated:  # the loop may have ended within the sample
            return
        self.muted, self._in_loop = cheap, set(repeated)
        # What runs unseen from now on lies within a frame whose return will be seen, and that is not returning now.
        site = self._numbering.innermost(sys._getframe(), passing=self.muted | {causes[-1]})
        if site in self.muted:  # the loop's first line, so that it is the same each time
            site = min(line for line in self.muted if base_of_site(line) == base_of_site(site))
        self._loop_site = site
        self.add(site, perf_counter_ns())
