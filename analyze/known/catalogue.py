"""The entries of names/causes.toml and names/remedies.toml, whose heads explain the fields."""

from functools import cache
from typing import Literal

from msgspec import Struct, convert

from analyze.names.patterns import compiled, data_file, searched


class Sign(Struct, frozen=True, forbid_unknown_fields=True):
    op: str | None = None
    parent: str | None = None
    inside: str | None = None
    then: str | None = None
    after: str | None = None
    before: str | None = None
    call: str | None = None
    needs: Literal["sync", "new_shapes", "gradient"] | None = None
    kernel: str | None = None
    inputs: str | None = None
    host: float | None = None
    gpu: float | None = None
    waits: Literal["go", "stay"] | None = None
    encloses: bool = True


class KnownCause(Struct, frozen=True, forbid_unknown_fields=True, eq=False):
    code: str
    title: str
    explanation: str
    advice: str
    source: str
    signs: list[Sign]
    frameworks: dict[str | None, str] = {}
    setting: str | None = None
    only_if_large: bool = False
    is_switch: bool = False
    may_be_warmup: bool = False
    is_upper_bound: bool = False


class Remedy(Struct, frozen=True, forbid_unknown_fields=True):
    advice: str
    source: str
    op: str = ""
    kernel: str = ""
    sizes_vary: bool = False
    is_read: bool = False
    action: str | None = None
    frameworks: dict[str | None, str] = {}


@cache
def known_causes() -> list[KnownCause]:
    return convert(data_file("causes")["cause"], list[KnownCause])


@cache
def remedies(finding: str) -> list[Remedy]:
    return convert(data_file("remedies")[finding], list[Remedy])


def remedy_for(finding: str, op: str | None, kernel: str | None = None) -> Remedy:
    """The first that fits. The last of each finding fits all."""
    op, kernel = searched(op or ""), searched(kernel or "")
    return next(one for one in remedies(finding) if compiled(one.op).search(op) and compiled(one.kernel).search(kernel))


def share_a_remedy(op: str, other: str) -> bool:
    """An op and its backward are slow for one reason."""
    return other == op or other.startswith(f"{op}_backward")
