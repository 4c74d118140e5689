"""Figures as people read them."""

from collections.abc import Sequence
from os.path import commonprefix
from string import digits

UNKNOWN = "unknown"
MOST_LISTED = 5  # ranks, files or steps in one sentence


def duration(us: float | None) -> str:
    if us is None:
        return UNKNOWN
    if abs(us) >= 1e6:
        return f"{us / 1e6:,.2f} s"
    if abs(us) >= 1e4:
        return f"{us / 1e3:.1f} ms"
    if abs(us) >= 1e3:
        return f"{us / 1e3:.2f} ms"
    return f"{us:.0f} µs" if abs(us) >= 100 else f"{us:.1f} µs"


def duration_range(low_us: float, high_us: float) -> str:
    """The unit is named once if both ends have it."""
    (low, low_unit), (high, unit) = (duration(us).split() for us in (low_us, high_us))
    return f"{low}{'' if low_unit == unit else ' ' + low_unit} to {high} {unit}"


def signed_duration(us: float) -> str:
    return f"+{duration(us)}" if us > 0 else duration(us)


def percent(share: float | None, signed: bool = False) -> str:
    if share is None:
        return UNKNOWN
    sign = "+" if signed else ""
    decimals = 2 if 0 < abs(share) < 0.001 else 1  # so that a small share does not read as 0.0%
    return f"{share:{sign}.{decimals}%}"


def size(count: float | None) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def signed_size(count: float) -> str:
    return f"+{size(count)}" if count > 0 else size(count)


def kind_in_words(kind: str) -> str:
    """A kind of memory."""
    return "other memory" if kind == "other" else kind.replace("_", " ")


def gigabytes(count: float | None) -> str:
    """In powers of ten, to stand beside a bandwidth."""
    return _scaled(count, 1000, ("B", "kB", "MB", "GB", "TB"))


def bandwidth(gbps: float | None) -> str:
    return _scaled(gbps, 1000, ("GB/s", "TB/s"))


def flops(count: float | None) -> str:
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def number(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:,.0f}" if abs(value) >= 100 or value == int(value) else f"{value:.3g}"


def counted(count: float, noun: str, plural: str | None = None) -> str:
    return f"{number(count)} {noun if count == 1 else plural or noun + 's'}"


def shortened(text: str, longest: int) -> str:
    """Paths and kernel names differ at their ends, so the middle goes."""
    if len(text) <= longest:
        return text
    return f"{text[: (longest - 1) // 2]}…{text[len(text) - longest // 2 :]}"


def distinct_ends(names: Sequence[str], longest: int) -> list[str]:
    """If shortening would make names alike, they lose the ending, and then the start, that all of them share."""
    kept = list(names)
    for is_ending in (True, False):
        if len({shortened(name, longest) for name in kept}) < len(set(kept)):
            shared = commonprefix([name[::-1] if is_ending else name for name in kept])  # noqa: RUF071 (no paths)
            if count := len(shared.rstrip(digits)):  # a number stays whole
                kept = [f"{name[:-count]}…" if is_ending else f"…{name[count:]}" for name in kept]
    return kept


def sentences(*parts: str | None) -> str:
    """Those that are there, one after another."""
    return " ".join(filter(None, parts))


def _scaled(value: float | None, base: int, units: tuple[str, ...]) -> str:
    if value is None:
        return UNKNOWN
    power = 0
    while abs(value) >= base and power < len(units) - 1:
        value, power = value / base, power + 1
    return f"{number(value)} {units[power]}"


def some(items: Sequence[object], count: int | None = None) -> str:
    """`count` is how many there are, if `items` has only the first."""
    listed = items[:MOST_LISTED]
    text, more = ", ".join(map(str, listed)), (count or len(items)) - len(listed)
    return f"{text} and {more} more" if more > 0 else text
