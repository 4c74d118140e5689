"""Time the whole report beside json.load and HTA, in one run. `make bench` sets this up."""

import argparse
import gzip
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from analyze.read.source import Source
from benchmarks.generate import SAMPLE, generate
from benchmarks.measure import ANALYZE, Run, measure

SMALL = SAMPLE.with_name("moe_loop.pt.trace.json.gz")
JSON_LOAD = "import json, sys; json.load(open(sys.argv[1]))"
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1])
analysis.get_temporal_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
analysis.get_comm_comp_overlap(visualize=False)
analysis.get_gpu_user_annotation_breakdown(visualize=False)
analysis.get_idle_time_breakdown(ranks=list(analysis.t.traces), visualize=False)
analysis.get_cuda_kernel_launch_stats(ranks=list(analysis.t.traces), visualize=False)
"""


def unpacked(source: Path, target: Path) -> Path:
    target.parent.mkdir()
    with source.open("rb") as packed, target.open("wb") as plain:
        plain.writelines(Source(packed, 1 << 20).blocks())
    return target


def layouts(trace: Path, other: Path) -> Iterator[str]:
    """Writes each layout to `other` in turn."""
    with trace.open("rb") as plain, gzip.open(other, "wb", compresslevel=6) as packed:
        shutil.copyfileobj(plain, packed)
    yield "gzipped"
    text = trace.read_bytes()
    middle = text.index(b'"name": "', len(text) // 2) + len(b'"name": "')
    other.write_bytes(text[:middle] + b'a "damaged" \\name\xff' + text[middle:])
    yield "with a damaged name"
    document = json.loads(text)
    other.write_text(json.dumps(document, separators=(",", ":")))
    yield "on one line"
    other.write_text(json.dumps(document, indent=2))
    yield "re-indented"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="default: a generated one of 250 MB")
    parser.add_argument("--hta-python", help="a Python that has HTA; without it, HTA is left out")
    parser.add_argument("--repeats", type=int, default=3, help="the best counts; HTA runs once on the large trace")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        cache = scratch / "cache"

        def best(*command: str | Path) -> Run:
            return min(measure(*command) for _ in range(args.repeats))

        def cold(path: Path) -> Run:
            runs = []
            for _ in range(args.repeats):
                shutil.rmtree(cache, ignore_errors=True)
                runs.append(measure(*ANALYZE, path, "--format", "json", cache=cache))
            return min(runs)

        def show(what: str, run: Run, base: Run, base_name: str) -> None:
            ratio = run.seconds / base.seconds
            print(f"| {what} | {run.seconds:.2f} | {run.mib:.0f} | {ratio:.2f} × {base_name} |", flush=True)

        trace = unpacked(args.trace or generate(scratch / "made.json", 250), scratch / "large" / "trace.json")
        print("| Run | Seconds | MiB | Ratio |\n|---|---:|---:|---|")
        load, ours = best(sys.executable, "-c", JSON_LOAD, trace), cold(trace)
        show(f"`json.load`, {trace.stat().st_size / 1e6:.0f} MB", load, load, "`json.load`")
        show("`analyze`, cold", ours, load, "`json.load`")
        for what, flag, values in (
            ("another table, cached", "--table", ("ops", "layers", "idle")),
            ("new options, cached", "--peak-tflops", ("500", "600", "700")),
        ):
            show(what, min(measure(*ANALYZE, trace, flag, value, cache=cache) for value in values), ours, "cold")
        for layout in layouts(trace, scratch / "other.json"):
            show(layout, cold(scratch / "other.json"), ours, "cold")
        if args.hta_python:
            show("HTA", measure(args.hta_python, "-c", HTA, trace.parent), ours, "cold")
            small = unpacked(SMALL, scratch / "small" / "trace.json")
            # Short runs are noisy, so they take turns.
            commands = (args.hta_python, "-c", HTA, small.parent), (*ANALYZE, small, "--format", "json", "--no-cache")
            theirs, ours = map(min, zip(*([measure(*one) for one in commands] for _ in range(9)), strict=True))
            show(f"HTA, {small.stat().st_size / 1e6:.0f} MB", theirs, theirs, "HTA")
            show("`analyze` on that, cold", ours, theirs, "HTA")


if __name__ == "__main__":
    main()
