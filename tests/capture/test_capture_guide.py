"""The commands of docs/guides/recording.md run on the CPU, and print what it shows."""

import re
import shlex
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")]
ROOT = Path(__file__).resolve().parents[2]
OFFLINE = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
PROGRAMS = {
    "capture": ["-m", "capture"],
    "torchrun": ["-m", "torch.distributed.run", "--local-addr", "127.0.0.1"],
    "analyze": ["-c", "from analyze.cli import main; main()"],
}
# For each example of the guide: its script, the packages that it needs, its ranks and its traced steps.
EXAMPLES = [
    ("trainer.py", ["transformers", "accelerate"], [None], [10, 11, 12]),
    ("lightning_job.py", ["lightning"], [0, 1], [10, 11, 12]),
    ("ddp.py", [], [0, 1], [5, 6, 7]),
]


@pytest.mark.parametrize(("script", "packages", "ranks", "steps"), EXAMPLES, ids=[row[0] for row in EXAMPLES])
def test_example(tmp_path, python, read, script, packages, ranks, steps):
    for package in packages:
        pytest.importorskip(package)
    guide = (ROOT / "docs" / "guides" / "recording.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```console\n(.*?)^```", guide, re.S | re.M)
    assert len(blocks) == len(EXAMPLES)
    (block,) = [block for block in blocks if f"examples/{script}" in block]
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M):
        program, *arguments = shlex.split(command)
        done = python(*PROGRAMS[program], *arguments, **OFFLINE)
        for excerpt in shown.split("…\n"):
            assert excerpt.strip("\n") in done.stdout + done.stderr
        assert "Traceback" not in done.stderr
    traces = [read(path) for path in sorted(tmp_path.glob("traces/*/*.gz"))]
    assert [(trace.facts["rank"], trace.steps) for trace in traces] == [(rank, steps) for rank in ranks]
