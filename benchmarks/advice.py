"""Print predicted beside measured savings for the traces that advice_record.py leaves in a folder."""

import sys
from pathlib import Path

import analyze


def row(before_path: Path) -> str:
    code = before_path.name.partition("-")[0]
    before, after = (
        analyze.load(before_path.with_name(before_path.name.replace("before", w))) for w in ("before", "after")
    )
    findings = before.table("findings").with_row_index("place", 1).filter(code=code)
    was, now = (result.summary["unprofiled_step_us"] / 1000 for result in (before, after))
    place, predicted = "not found", "–"
    if findings.height:
        place, predicted = findings["place"][0], f"{findings['saving_unprofiled_us'][0] / 1000:.1f}"
    return f"| `{code}` | {place} | {was:.1f} | {now:.1f} | {predicted} | {was - now:.1f} |"


if __name__ == "__main__":
    print("| Finding | Its place | Before, ms | After, ms | Predicted saving, ms | Measured saving, ms |")
    print("|---|---:|---:|---:|---:|---:|")
    for path in sorted(Path(sys.argv[1]).glob("*-before*.json.gz")):
        print(row(path))
