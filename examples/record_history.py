"""Record the runs of sample_traces/history on a GPU: eight commits of nightly.py, of which the last is slower.

python examples/record_history.py traces/history
for run in traces/history/*; do analyze $run --format json | gzip -n > sample_traces/history/${run##*/}.json.gz; done
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent
RUNS = 8


def main(out: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(EXAMPLES, scratch, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))

        def run(*command: str) -> None:
            subprocess.run(command, cwd=scratch, env=os.environ | {"PYTHONPATH": str(EXAMPLES.parent)}, check=True)

        run("git", "init", "-q")
        run("git", "add", ".")
        for number in range(1, RUNS + 1):
            if number == RUNS:
                script = Path(scratch, "nightly.py")
                script.write_text(script.read_text().replace("GROUPED_EXPERTS = True", "GROUPED_EXPERTS = False"))
            run("git", "-c", "user.name=sample", "-c", "user.email=", "commit", "-aq", "--allow-empty", "-m", "Next")
            options = "--out", str(out / f"run{number:02}"), "--tokens-per-step", "16384"
            run(sys.executable, "-m", "capture", *options, "nightly.py")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve()) if len(sys.argv) == 2 else sys.exit(__doc__)
