"""Print the estimated step without the profiler beside the one that `capture` measured, for its gzipped traces."""

import gzip
import json
import statistics
import sys
import tempfile
from pathlib import Path

import analyze

HOST_BOUND = 1.25  # a traced step this many times the measured one is one that the profiler's cost decides


def estimated_without_measurement(trace: Path, scratch: Path) -> float:
    document = json.loads(gzip.decompress(trace.read_bytes()))
    del document["kinetoscope"]["unprofiled_step_us"]
    scratch.write_text(json.dumps(document))
    return analyze.load(scratch, cache=False).summary["estimated_step_us"]


def main(traces: list[Path]) -> None:
    print("| Trace | Traced, ms | Estimated, ms | Measured, ms | Error |")
    print("|---|---:|---:|---:|---:|")
    errors: dict[bool, list[float]] = {True: [], False: []}
    with tempfile.TemporaryDirectory() as folder:
        for trace in traces:
            summary = analyze.load(trace).summary
            traced, measured = summary["step_us"], summary["unprofiled_step_us"]
            if measured is None:
                continue
            estimated = estimated_without_measurement(trace, Path(folder) / "trace.json")
            error = estimated / measured - 1
            errors[traced > HOST_BOUND * measured].append(abs(error))
            times = " | ".join(f"{time / 1000:.1f}" for time in (traced, estimated, measured))
            print(f"| {trace.name} | {times} | {error:+.0%} |")
    for is_slowed, found in errors.items():
        if found:
            kind = "slowed by over a quarter" if is_slowed else "slowed less"
            print(f"\n{len(found)} traces {kind}: median error {statistics.median(found):.0%}, worst {max(found):.0%}.")


if __name__ == "__main__":
    main([Path(name) for name in sys.argv[1:]])
