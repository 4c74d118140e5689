"""The known causes that a trace shows in its steps."""

from typing import NamedTuple

import numpy as np
import polars as pl

from analyze.analysis.scope import Scope, once, once_for_steps
from analyze.known.catalogue import KnownCause, Sign
from analyze.known.signs import Signs
from analyze.model.indices import Mask
from analyze.model.intervals import Intervals


class Seen(NamedTuple):
    sign: Sign
    spans: pl.DataFrame  # of the host, as `start` and `end`
    launches: Mask  # over `Scope.launches`


@once_for_steps
def signs_of(scope: Scope) -> Signs:
    return Signs(scope.linked, scope.ops, scope.shape_texts)


def seen(scope: Scope, cause: KnownCause) -> list[Seen]:
    """One for each of its signs, or none if the cause does not hold."""
    return once(_seen)(scope.steady, cause)


def holds(scope: Scope, cause: KnownCause, first: Seen) -> bool:
    """Whether its first sign is there, or `capture` saw its setting on."""
    is_set = cause.setting and getattr(scope.linked.header.settings, cause.setting)
    return bool(is_set or first.spans.height or first.launches.any())


def _seen(scope: Scope, cause: KnownCause) -> list[Seen]:
    first = _in_steps(scope, cause.signs[0])
    if not holds(scope, cause, first):
        return []
    return [first, *(_in_steps(scope, sign) for sign in cause.signs[1:])]


def _in_steps(scope: Scope, sign: Sign) -> Seen:
    if not (match := signs_of(scope).find(sign)):
        return Seen(sign, match.spans, np.zeros(scope.launches.height, dtype=bool))
    spans = match.spans.filter(Intervals.of(scope.slots).contains(match.spans["start"].to_numpy()))
    return Seen(sign, spans, match.launches[scope.is_covered])
