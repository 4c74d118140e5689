import subprocess
import sys

from tests.builders import SAMPLES


def test_the_command_says_that_torch_is_missing():
    # -S leaves out site-packages, and torch with it.
    done = subprocess.run([sys.executable, "-S", "-m", "capture", "train.py"], cwd=SAMPLES.parent, capture_output=True)
    assert (done.returncode, done.stderr.count(b"\n"), b"torch is not installed" in done.stderr) == (2, 1, True)
