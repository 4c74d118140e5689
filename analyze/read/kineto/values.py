"""Values from a header or an event's arguments, which a user or another release may have written.

One of the wrong type is unknown.
"""

import math
import re
from typing import Any

import orjson


def as_object(value: Any) -> dict[str, Any]:
    if isinstance(value, str):  # add_metadata() stores JSON as a string
        try:
            value = orjson.loads(value)
        except orjson.JSONDecodeError:
            return {}
    return value if isinstance(value, dict) else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def as_text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def as_switch(value: Any) -> bool | None:
    return value if isinstance(value, bool) else None


def as_whole(value: Any) -> int | None:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,19}", value):
        value = int(value)
    return int(value) if type(value) in (int, float) and 0 <= value < 1 << 63 else None


def with_integers(value: Any) -> Any:
    """Tools that rewrite a trace can write 512 as 512.0."""
    if isinstance(value, list):
        return [with_integers(item) for item in value]
    return int(value) if type(value) is float and value.is_integer() and abs(value) < 1 << 63 else value


def as_positive(value: Any) -> float | None:
    return value if type(value) in (int, float) and 0 < value < math.inf else None
