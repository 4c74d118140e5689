"""Fail a CI job when the last run is worse than the level before it, by more than a limit and than the noise."""

from analyze.analysis.compare.comparison import TracePair
from analyze.analysis.compare.figures import HIGHER_IS_BETTER
from analyze.analysis.compare.gate import (
    FAILED,
    PASSED,
    REFUSED,
    Gate,
    doubt,
    is_beyond,
    misfit,
    unknown_figure,
    what_grew,
)
from analyze.analysis.compare.history.levels import Level
from analyze.analysis.compare.history.series import RunSeries
from analyze.analysis.compare.history.shifts import HOST_DRIFT, Course
from analyze.model.words import counted, percent, sentences

_ESTABLISHED = 3  # runs; fewer neither show their noise nor make a level the usual one


def history_gate(series: RunSeries, limit: float, figure: str | None = None) -> Gate:
    name, last = figure or series.judged, len(series.runs) - 1
    if why := series.obstacles.get(last):
        return Gate(REFUSED, why)
    earlier = series.values(name)
    if (value := earlier.pop(last, None)) is None:
        return Gate(REFUSED, unknown_figure(name, series.runs[last].trace))
    if not earlier:
        return Gate(REFUSED, f"No run before {series.runs[last].name} has {name} to compare with. Add earlier runs.")
    course = Course(name, earlier)
    level = _usual_level(course, earlier)
    pair = TracePair(series.runs[level.places[-1]].reopen(), series.runs[last].reopen(), yardstick=series.yardstick)
    if why := pair.obstacle or misfit(pair, name):
        return Gate(REFUSED, why)

    # With too few runs the noise is unknown, and the limit alone decides, as in a diff.
    noise = (course.noise or 0) * (1 + 1 / len(level.places)) ** 0.5 if len(course.values) >= _ESTABLISHED else None
    worse = level.value - value if name in HIGHER_IS_BETTER else value - level.value
    by = f"{percent(abs(worse) / level.value)} " if level.value else ""
    how = f"{by}{'worse' if worse > 0 else 'better'} than" if worse else "the same as"
    found = f"{name} of {series.runs[last].name} is {how} the level of {counted(len(level.places), 'earlier run')}."
    of_noise = "is unknown" if noise is None else f"is {percent(noise)}"
    bounds = f"The limit is {percent(limit)}, and the noise between runs {of_noise}."
    if is_beyond(worse, level.value, max(limit, noise or 0)):
        return Gate(FAILED, sentences(found, bounds, what_grew(pair, name)))
    if is_beyond(worse, level.value, max(limit, HOST_DRIFT)):  # noise that hides more proves nothing
        return Gate(REFUSED, f"{found} {bounds} Record the same job each time, on a machine with no other load.")
    if name == series.judged and (why := doubt(pair, max(limit, noise or 0))):
        return Gate(REFUSED, why)
    return Gate(PASSED, sentences(found, bounds, _earlier_regression(series, course, level, name)))


def _earlier_regression(series: RunSeries, course: Course, level: Level, name: str) -> str | None:
    for shift in course.shifts:
        if shift.after == level and (shift.ratio < 1) == (name in HIGHER_IS_BETTER):
            since = series.runs[level.places[0]].name
            return f"That level is itself {percent(abs(shift.ratio - 1))} worse than the one before {since}."
    return None


def _usual_level(course: Course, earlier: dict[int, float]) -> Level:
    """A regression is not the new level on its second night. A figure that is mostly 0, as a wait can be, has that."""
    if 2 * len(course.values) <= len(earlier):
        return Level([place for place, value in earlier.items() if value <= 0], 0)
    return next((level for level in course.levels[::-1] if len(level.places) >= _ESTABLISHED), course.levels[0])
