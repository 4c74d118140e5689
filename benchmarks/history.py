"""How often a history sees a shift that is not there, and how often it finds one that is.

python -m benchmarks.history

The series are simulated, with normal noise of the logarithm. A shift starts at two thirds of a series, and counts as
found if a level starts at that run or beside it. The gate's false alarms are last runs beyond the noise of the others.
"""

import numpy as np

from analyze.analysis.compare.history.levels import levels_of, noise_of

SERIES = 1000
LENGTHS = (5, 10, 30, 100)
DEVIATIONS = (0.005, 0.02, 0.05)
SHIFT = 0.10


def rates(length: int, deviation: float, random: np.random.Generator) -> list[float]:
    false_shifts = false_gates = found = 0
    start = 2 * length // 3
    for _ in range(SERIES):
        steady = np.exp(random.normal(0, deviation, length)).tolist()
        false_shifts += len(levels_of(steady)) > 1
        *earlier, last = steady
        levels = levels_of(earlier)
        noise = noise_of(earlier, levels) * (1 + 1 / len(levels[-1].places)) ** 0.5
        false_gates += last > (1 + noise) * levels[-1].value
        shifted = [*steady[:start], *((1 + SHIFT) * value for value in steady[start:])]
        found += any(abs(level.places[0] - start) <= 1 for level in levels_of(shifted)[1:])
    return [count / SERIES for count in (false_shifts, false_gates, found)]


def main() -> None:
    random = np.random.default_rng(1)
    print(f"| Runs | Deviation | A false shift | A false alarm of the gate | A shift of {SHIFT:.0%} is found |")
    print("|---:|---:|---:|---:|---:|")
    for length in LENGTHS:
        for deviation in DEVIATIONS:
            cells = " | ".join(f"{rate:.1%}" for rate in rates(length, deviation, random))
            print(f"| {length} | {deviation:.1%} | {cells} |")


if __name__ == "__main__":
    main()
