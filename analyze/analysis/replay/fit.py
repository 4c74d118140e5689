"""Fit the estimate of the host's speed to a step that was measured without the profiler."""

from collections.abc import Callable
from math import exp, log

from analyze.model.fitted import DRIFT, OWN_HOST_ERROR, SLOWED_HOST_ERROR

_FARTHEST = 3.0  # as a logarithm: no fit makes the host over 20 times as fast or as slow
_CLOSE_ENOUGH = 0.002  # of the step
_HALVINGS = 9  # of the range of factors, which leaves the step about as close

Factors = tuple[float, float]  # for the host's slowed time, and for its other time
AS_ESTIMATED: Factors = (1.0, 1.0)


def fitted_factors(step_at: Callable[[Factors], float], slowed: float, own: float, measured: float) -> Factors:
    """The likeliest factors, given how much time of each kind the estimate has.

    In a host-bound step, the host explains the difference. In one where the GPU is the limit and the host has time to
    spare, a few percent are more likely drift than a host that is twice as slow.
    """
    estimate = step_at(AS_ESTIMATED)
    # As in least squares, each kind takes a part of the difference that grows with its time and its error.
    pulls = slowed * SLOWED_HOST_ERROR**2, own * OWN_HOST_ERROR**2
    if not estimate or not max(pulls):
        return AS_ESTIMATED

    def factors(amount: float) -> Factors:
        return exp(amount * pulls[0] / max(pulls)), exp(amount * pulls[1] / max(pulls))

    def surprise(found: Factors) -> float:
        errors = log(found[0]) / SLOWED_HOST_ERROR, log(found[1]) / OWN_HOST_ERROR
        return sum(error**2 for error in (*errors, log(measured / step_at(found)) / DRIFT))

    fitted = factors(_closest(lambda amount: step_at(factors(amount)), estimate, measured))
    return min(AS_ESTIMATED, fitted, key=surprise)


def _closest(step_at: Callable[[float], float], estimate: float, measured: float) -> float:
    """The amount nearest to 0 at which the step is as close to the measured one as the host can bring it."""
    sign = 1 if estimate > measured else -1
    near, far = 0.0, -sign * _FARTHEST
    # Where the GPU sets the step before the measurement is reached, the host need only stop being the limit.
    limit = step_at(far) + sign * _CLOSE_ENOUGH * measured
    target = max(measured, limit) if estimate > measured else min(measured, limit)
    if sign * (estimate - target) <= _CLOSE_ENOUGH * measured:
        return 0
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        near, far = (middle, far) if sign * (step_at(middle) - target) > 0 else (near, middle)
    return (near + far) / 2
