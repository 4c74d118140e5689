"""What to copy of one trace into a merged one. Times are nanoseconds, as the trace has them."""

from dataclasses import dataclass

LaunchKey = tuple[int | None, int | None, str]  # a GPU event's start, correlation and name
Span = tuple[int, int]


def key_of(start: int | None, correlation: int | None, name: str) -> LaunchKey:
    """Paths in names are shortened after reading, so only what follows a file's last dot stays the same."""
    return start, correlation, name.rpartition(".")[2]


@dataclass(frozen=True)
class Cut:
    """Steps in a row share a span. Spans are in order."""

    on_host: list[Span]
    on_gpu: list[Span]
    correlations: frozenset[int]  # of the steps' runtime calls and GPU events


@dataclass(frozen=True)
class TraceExcerpt:
    labels: dict[LaunchKey, dict[str, object]]  # for each GPU event that is wanted, its module, phase and layer
    cut: Cut | None  # None for the whole trace
    base_time_ns: int
    earlier_work: list[Span]  # as in `Header`
    is_of_cut_file: bool


@dataclass(frozen=True)
class Placing:
    """Where one of several traces goes."""

    name: str  # for its rows; a rank's files share it
    shift_ns: int  # to add to its times
