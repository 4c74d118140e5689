"""Print the first finding of each trace that record.py leaves, beside the planted line and what the fix saved.

usage: python -m benchmarks.planted.score FOLDER, with the rounds unpacked there. Whether the finding's words name the
cause is for the reader to judge, so those are printed too.
"""

import json
import sys
from pathlib import Path

import analyze


def rows(truth_path: Path) -> tuple[str, str]:
    job = truth_path.name.partition(".")[0]
    truth = json.loads(truth_path.read_text(encoding="utf-8"))
    first = analyze.load(truth_path.with_name(f"{job}.pt.trace.json.gz")).table("findings").row(0, named=True)
    is_right = any((first["line"] or "").startswith(f"{truth['file']}:{line} ") for line in truth["lines"])
    line = "a switch" if not truth["lines"] else "right" if is_right else "wrong"
    predicted = "–" if first["saving_unprofiled_us"] is None else f"{first['saving_unprofiled_us'] / 1000:.1f}"
    saved = (truth["planted_step_us"] - truth["fixed_step_us"]) / 1000
    figures = (
        f"| {job} | `{first['code']}` | {line} | {truth['planted_step_us'] / 1000:.1f} | {predicted} | {saved:.1f} |"
    )
    return figures, f"{job}\n  planted: {truth['cause']}\n  found: {first['title']}. {first['evidence']} {first['fix']}"


if __name__ == "__main__":
    found = [rows(path) for path in sorted(Path(sys.argv[1]).glob("*.truth.json"))]
    print("| Job | First finding | Its line | Step, ms | Predicted saving, ms | Measured saving, ms |")
    print("|---|---|---|---:|---:|---:|")
    print(*(figures for figures, _ in found), "", *(words for _, words in found), sep="\n")
