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
SMALL_REPEATS = 20
QUESTIONS = {
    "another table, cached": ("--table", "ops"),
    "new options, cached": ("--peak-tflops", "500", "--format", "json"),
}
IMPORTS = "import click, numpy, polars"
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


def layouts(trace: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    def written(layout: str, content: bytes) -> tuple[str, Path]:
        (folder / layout).write_bytes(content)
        return layout, folder / layout

    text = trace.read_bytes()
    yield written("gzipped", gzip.compress(text, compresslevel=6))
    middle = text.index(b'"name": "', len(text) // 2) + len(b'"name": "')
    yield written("with a damaged name", text[:middle] + b'a "damaged" \\name\xff' + text[middle:])
    document = json.loads(text)
    yield written("on one line", json.dumps(document, separators=(",", ":")).encode())
    yield written("re-indented", json.dumps(document, indent=2).encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", nargs="?", type=Path, help="default: a generated one of 250 MB")
    parser.add_argument("--hta-python", help="a Python that has HTA; without it, HTA is left out")
    parser.add_argument("--repeats", type=int, default=5, help="the best counts")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        cache = scratch / "cache"

        def cold(path: Path) -> Run:
            shutil.rmtree(cache, ignore_errors=True)
            return measure(*ANALYZE, path, "--format", "json", cache=cache)

        def show(what: str, run: Run, base: Run, base_name: str) -> None:
            ratio = run.seconds / base.seconds
            print(f"| {what} | {run.seconds:.2f} | {run.mib:.0f} | {ratio:.2f} × {base_name} |", flush=True)

        trace = unpacked(args.trace or generate(scratch / "made.json", 250), scratch / "large" / "trace.json")
        print("| Run | Seconds | MiB | Ratio |\n|---|---:|---:|---|")
        others = dict(layouts(trace, scratch))
        rivals = {"HTA": (args.hta_python, "-c", HTA, trace.parent)} if args.hta_python else {}
        # A shared machine's speed drifts, so the runs take turns.
        rounds = [
            {
                "load": measure(sys.executable, "-c", JSON_LOAD, trace),
                "cold": cold(trace),
                "with `--no-cache`": measure(*ANALYZE, trace, "--format", "json", "--no-cache"),
                **{what: measure(*ANALYZE, trace, *flags, cache=cache) for what, flags in QUESTIONS.items()},
                **{layout: cold(path) for layout, path in others.items()},
                **{rival: measure(*command) for rival, command in rivals.items()},
            }
            for _ in range(args.repeats)
        ]
        best = {what: min(runs[what] for runs in rounds) for what in rounds[0]}
        load, ours = best.pop("load"), best.pop("cold")
        show(f"`json.load`, {trace.stat().st_size / 1e6:.0f} MB", load, load, "`json.load`")
        show("`analyze`, cold", ours, load, "`json.load`")
        for what, run in best.items():
            show(what, run, ours, "cold")

        small = unpacked(SMALL, scratch / "small" / "trace.json")
        size = f"{small.stat().st_size / 1e6:.0f} MB"
        commands = {
            f"`{IMPORTS}`": (sys.executable, "-c", IMPORTS),
            f"the report of {size}": (*ANALYZE, small),
            "one table of it": (*ANALYZE, small, "--table", "kernels"),
            **({f"HTA, {size}": (args.hta_python, "-c", HTA, small.parent)} if args.hta_python else {}),
        }
        turns = ([measure(*command) for command in commands.values()] for _ in range(SMALL_REPEATS))
        runs = list(map(min, zip(*turns, strict=True)))
        for what, run in zip(commands, runs, strict=True):
            show(what, run, runs[0], "the imports")


if __name__ == "__main__":
    main()
