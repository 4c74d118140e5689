"""Print predicted beside measured steps for what plan_record.py leaves in a folder."""

import json
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import analyze

SUFFIX = ".measured.json"


def compared(measured_path: Path) -> Iterator[tuple[str, list[str], float, float]]:
    """The model, the fixes so far, and the step as predicted from the first trace and as measured."""
    model = measured_path.name.removesuffix(SUFFIX)
    unfixed = analyze.load(measured_path.with_name(f"{model}.pt.trace.json.gz"))
    for row in json.loads(measured_path.read_text()):
        yield model, row["fixed"], unfixed.whatif(fix=row["fixed"]).summary["predicted_step_us"], row["step_us"]


def main(folder: Path) -> None:
    print("| Model | After fixing | Predicted, ms | Measured, ms | Error |")
    print("|---|---|---:|---:|---:|")
    errors = []
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        for model, fixed, predicted, measured in compared(path):
            error = predicted / measured - 1
            errors += [abs(error)] if fixed else []
            names = f"| `{fixed[-1]}`" if fixed else f"{model} | nothing"
            print(f"| {names} | {predicted / 1000:.1f} | {measured / 1000:.1f} | {error:+.0%} |")
    print(f"\nOver {len(errors)} fixed steps: median error {statistics.median(errors):.0%}, worst {max(errors):.0%}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
