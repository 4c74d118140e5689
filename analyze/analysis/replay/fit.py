"""Fit the estimate of the profiler's cost to a step that was measured without it."""

from collections.abc import Callable
from math import log

# A measured step can differ from the estimate for two reasons. These are their usual sizes, as logarithms.
_HOST_ERROR = 0.15  # of the estimate for the host's time
_DRIFT = 0.025  # of all times between two runs, as when the GPU's clock follows its power

_SLOWEST_HOST, _FASTEST_HOST = -0.5, 6.0  # powers; the first allows a run that was slower than the traced one
_CLOSE_ENOUGH = 0.005  # of the step
_HALVINGS = 9  # of that range of powers, which leaves the step about as close


def fitted_power(step_and_host: Callable[[float], tuple[float, float]], measured: float) -> float:
    """The power of the host's estimated shares that explains the measured step best; 1 is the estimate itself.

    In a host-bound step, the host explains the difference. In one where the GPU is the limit and the host has time to
    spare, a few percent are more likely drift than a host that is twice as slow.
    """
    estimate, host = step_and_host(1)
    if not estimate or not host:
        return 1
    power = _closest(lambda power: step_and_host(power)[0], estimate, measured)
    step, fitted_host = step_and_host(power)

    def surprise(step: float, host_ratio: float) -> float:
        return (log(measured / step) / _DRIFT) ** 2 + (log(host_ratio) / _HOST_ERROR) ** 2

    return power if surprise(step, fitted_host / host) < surprise(estimate, 1) else 1


def _closest(step_at: Callable[[float], float], estimate: float, measured: float) -> float:
    """The power nearest to 1 at which the step is as close to the measured one as the host can bring it."""
    sign = 1 if estimate > measured else -1
    near, far = 1.0, _FASTEST_HOST if estimate > measured else _SLOWEST_HOST
    # Where the GPU sets the step before the measurement is reached, the host need only stop being the limit.
    limit = step_at(far) + sign * _CLOSE_ENOUGH * measured
    target = max(measured, limit) if estimate > measured else min(measured, limit)
    if sign * (estimate - target) <= _CLOSE_ENOUGH * measured:
        return 1
    for _ in range(_HALVINGS):
        middle = (near + far) / 2
        near, far = (middle, far) if sign * (step_at(middle) - target) > 0 else (near, middle)
    return (near + far) / 2
