"""Show how the time and memory of `analyze ranks` grow with the number of ranks."""

import gzip
import json
import tempfile
from pathlib import Path

from benchmarks.generate import sample
from benchmarks.measure import ANALYZE, measure

COUNTS = (16, 64, 256)


def main() -> None:
    body = gzip.compress(json.dumps(sample())[1:].encode())
    print("| Ranks | Seconds | Seconds per rank | MiB, all processes |\n|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        for count in COUNTS:
            for rank in range(count):
                start = json.dumps({"distributedInfo": {"rank": rank, "world_size": count}})[:-1] + ","
                (Path(folder) / f"rank{rank}.json.gz").write_bytes(gzip.compress(start.encode()) + body)
            run = measure(*ANALYZE, "ranks", folder, "--format", "json")
            print(f"| {count} | {run.seconds:.1f} | {run.seconds / count:.2f} | {run.mib:.0f} |", flush=True)


if __name__ == "__main__":
    main()
