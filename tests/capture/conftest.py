import copy
import gc
import gzip
import io
import json
import os
import subprocess
import sys
import textwrap
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from capture import messages, script
from capture.cli import parse
from tests.capture.pretend_gpu import PretendGpu
from tests.capture.scripts import PRELUDE

ROOT = Path(__file__).resolve().parents[2]


class Trace:
    """A trace file read with nothing but the standard library."""

    def __init__(self, path):
        self.text = gzip.decompress(Path(path).read_bytes()).decode()
        self.header = json.loads(self.text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))
        self.facts = self.header["kinetoscope"]
        spans = [e for e in self.header["traceEvents"] if e["ph"] == "X" and e["cat"] != "gpu_user_annotation"]
        self.events = sorted(spans, key=lambda event: event["ts"])

    def named(self, prefix):
        return [event for event in self.events if event["name"].startswith(prefix)]

    def names(self, prefix):
        return [event["name"] for event in self.named(prefix)]

    @property
    def steps(self):
        return [int(name.partition("#")[2]) for name in self.names("ProfilerStep#")]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 16, bias=False), nn.GELU(), nn.Linear(16, 8, bias=False))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Net(nn.Module):
    """2 × (16 + 128 + 128) + 32 = 576 parameters."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(8, 4, bias=False)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("CAPTURE_") or name in ("RANK", "WORLD_SIZE")]:
        monkeypatch.delenv(name)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def read():
    return Trace


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net()


@pytest.fixture
def x():
    return torch.linspace(-1, 1, 24).reshape(3, 8)


@pytest.fixture
def gpu(monkeypatch):
    """Tensors that the test makes are on it."""
    gc.freeze()  # hides what earlier tests have left from the census
    with PretendGpu(lambda *change: monkeypatch.setattr(*change, raising=False)) as gpu:
        yield gpu
    gc.unfreeze()


@pytest.fixture
def python(tmp_path):
    """Runs Python in the test's folder, with this checkout on its path."""

    def run(*arguments, status=0, **environment):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **environment},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert done.returncode == status, done.stderr
        return done

    return run


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command on a script, in this process, since starting torch takes seconds."""
    monkeypatch.chdir(tmp_path)
    for name in ("path", "argv", "orig_argv", "excepthook"):
        monkeypatch.setattr(sys, name, copy.copy(getattr(sys, name)))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(messages, "stream", None)

    def run(body, command="--start 3 --steps 2 job.py"):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(body))
        status, error = 0, None
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            try:
                script.run(**parse("capture", command.split()))
            except SystemExit as stop:
                status = stop.code or 0
            except BaseException as raised:
                status, error = 1, raised
        return SimpleNamespace(exit_code=status, error=error, stdout=stdout.getvalue(), stderr=stderr.getvalue())

    return run


@pytest.fixture
def result(tmp_path, read):
    return lambda: read(tmp_path / "traces" / "trace.pt.trace.json.gz")


@pytest.fixture
def analyze(python):
    def run(*arguments):
        return json.loads(python("-c", "from analyze.cli import main; main()", *arguments, "--format", "json").stdout)

    return run
