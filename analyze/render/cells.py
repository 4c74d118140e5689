"""Headers and cells as people read them, for every format that is not raw data."""

import math
import re
from typing import Any

from analyze.model import words
from analyze.report.schema import Column

NONE = "(none)"
UNKNOWN = "–"
_SPELLINGS = {"gpu": "GPU", "cpu": "CPU", "gemm": "GEMM", "mfu": "MFU", "hfu": "HFU", "flops": "FLOPs", "id": ""}
_SPELLINGS |= {"tflops": "TFLOP/s", "gbps": "GB/s", "dur": "duration", "us": "", "bytes": "", "speedup": "speed-up"}
_SPELLINGS |= {"kv": "KV"}
_HEADERS = {"limit_us": "Time at limit", "is_straggler": "Straggler", "is_inferred": "Inferred", "bytes": "Size"}
_HEADERS |= {"saving_bytes": "Memory saved", "is_at_peak": "At peak"}
_HEADERS |= {"tokens_per_s": "Tokens/s", "output_tokens_per_s": "Output tokens/s", "samples_per_s": "Samples/s"}
_LONGEST_CELL = 8000  # characters; no one reads more, and data formats have it whole
IDENTIFIERS = (
    *("correlation", "step", "iteration", "layer", "stream", "device_id", "stage", "match", "peak_step"),
    *("rank", "straggler", "fullest_rank", "waits_for", "last_rank", "peer"),
)
_BESIDE_BANDWIDTH = ("read_bytes", "weight_bytes", "kv_bytes")  # in powers of ten, as GB/s is
_CODE = re.compile(r"`([\w .,:=()-]+)`")  # only what is inert in every format
# Control characters, and the marks that reorder text around them.
_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def visible(text: str) -> str:
    """Text from a trace with nothing in it that a terminal or a file format would act on."""
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], text)


def harmless(output: str) -> str:
    """The same for whole lines of a data format, on their way to a terminal."""
    return _INVISIBLE.sub(lambda found: found[0] if found[0] in "\t\n" else visible(found[0]), output)


def code_parts(prose: str) -> list[tuple[str, bool]]:
    """Our sentences put code in backticks. This gives their pieces, each with whether it is code."""
    return [(part, index % 2 == 1) for index, part in enumerate(_CODE.split(prose)) if part]


def quoted_code(prose: str) -> str:
    """For a format that has no type for code."""
    return _CODE.sub(r"“\1”", prose)


def header(column: Column) -> str:
    """The column's name in words, without a unit that its cells spell out."""
    if given := column.header or _HEADERS.get(column.name):
        return given
    text = " ".join(filter(None, (_SPELLINGS.get(word, word) for word in column.name.split("_"))))
    return text[:1].upper() + text[1:]


def cell(value: Any, column: Column, is_label: bool = False) -> str:
    """A null label means that the work belongs to none; any other null is unknown."""
    if value is None:
        return NONE if is_label else UNKNOWN
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float) or not math.isfinite(value):
        return visible(words.shortened(str(value), _LONGEST_CELL))
    if column.name in IDENTIFIERS:
        return str(value)
    if column.unit == "share":
        return words.percent(value, signed=column.name.endswith("change"))
    if column.name in _BESIDE_BANDWIDTH:
        return words.gigabytes(value)
    text = {"us": words.duration, "bytes": words.size, "flops": words.flops}.get(column.unit, words.number)(value)
    return f"+{text}" if column.name.startswith("delta_") and value > 0 else text
