"""The command under real launchers, on the CPU with gloo."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from capture.cli import main
from tests.capture.scripts import PRELUDE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback interface")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "CUDA_VISIBLE_DEVICES": ""}
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]

SPAWNING = """
import os
import torch.distributed as dist

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 6
    def __getitem__(self, index):
        assert "capture" not in nn.Module._call_impl.__code__.co_filename
        assert "capture" not in torch.optim.Optimizer.__init__.__code__.co_filename
        assert not [name for name in os.environ if "CAPTURE" in name]
        return x

def train(rank, store):
    optimizer = torch.optim.SGD(model.parameters())
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    parallel = nn.parallel.DistributedDataParallel(model)
    for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"):
        with torch.profiler.record_function(f"rank {rank}"):
            parallel(batch).sum().backward()
        optimizer.step()
    dist.destroy_process_group()

if __name__ == "__main__":
    model(x)
    for launch, method in enumerate(sys.argv[1:]):
        store = os.path.abspath(f"store{launch}")
        torch.multiprocessing.start_processes(train, [store], nprocs=2, start_method=method)
"""
LIGHTNING = """
import lightning

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, batch, number):
        with torch.profiler.record_function(f"rank {self.global_rank} batch {number}"):
            return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
ddp = dict(accelerator="cpu", devices=2, strategy="ddp")
trainer = lightning.Trainer(max_steps=6, accumulate_grad_batches=2, **ddp, **quiet)
trainer.fit(Task(), torch.utils.data.DataLoader([x] * 24))
"""


@pytest.fixture
def launch(tmp_path, python):
    def launch(body, options, *arguments, status=0, **environment):
        (tmp_path / "job.py").write_text(PRELUDE + body)
        return python("-m", "capture", *options.split(), "job.py", *arguments, status=status, **LOOPBACK, **environment)

    return launch


@pytest.fixture
def temporary():
    """Shorter than `tmp_path`: DataLoader workers put a socket in it, and hang if its path exceeds 107 bytes."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def traces(tmp_path, read):
    return lambda: {path.name.partition(".")[0]: read(path) for path in tmp_path.glob("traces/*")}


@pytest.mark.parametrize(
    ("methods", "ranks", "traced"), [(["spawn"], "all", [0, 1]), (["fork", "fork"], "1", [1]), (["fork"], "0", [0])]
)
def test_ranks_from_multiprocessing_are_traced_once_and_their_workers_left_alone(
    temporary, launch, traces, methods, ranks, traced
):
    # The window outlasts the loop, so each rank writes as it exits, when it has left its group.
    done = launch(SPAWNING, f"--start 4 --steps 9 --ranks {ranks}", *methods, TMPDIR=str(temporary))
    assert sorted(traces()) == [f"trace_rank{rank}" for rank in traced]
    for rank in traced:
        trace = traces()[f"trace_rank{rank}"]
        assert (trace.facts["rank"], trace.facts["world_size"], trace.facts["parameters"]) == (rank, 2, 30)
        assert (trace.steps, trace.names("rank")) == ([4, 5], [f"rank {rank}"] * 2)
    assert done.stderr.count("capture: ") == len(traced)
    assert not list(temporary.glob("capture-*"))


def test_the_command_fails_when_a_chosen_rank_never_reaches_the_window(launch, traces):
    done = launch(SPAWNING, "--start 20 --ranks 1,5", "fork", status=1)
    assert traces() == {}
    for message in ("ended after 6 step(s)", "started rank(s) 1, which left no trace", "there is no rank 5"):
        assert message in done.stderr


def test_lightnings_own_ranks_are_traced(launch, traces):
    pytest.importorskip("lightning")
    launch(LIGHTNING, "--start 2 --steps 2 --ranks all")
    assert sorted(traces()) == ["trace_rank0", "trace_rank1"]
    for rank in (0, 1):
        trace = traces()[f"trace_rank{rank}"]
        assert (trace.facts["rank"], trace.facts["world_size"], trace.steps) == (rank, 2, [2, 3])
        assert trace.names("rank") == [f"rank {rank} batch {number}" for number in (4, 5, 6, 7)]


def test_an_unrelated_child_loads_nothing_and_keeps_its_own_sitecustomize(tmp_path, run, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("MINE = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    before = dict(os.environ)
    child = "import sys, sitecustomize; print(sitecustomize.MINE, {'torch', 'capture'} & set(sys.modules))"
    done = run(f"import subprocess; print(subprocess.check_output([sys.executable, '-c', {child!r}], text=True))")
    assert done.stdout.strip() == "True set()"
    assert dict(os.environ) == before


@pytest.mark.parametrize("on", [True, False])
def test_every_flag_passes_through_torchrun(tmp_path, python, read, on):
    switches = {"shapes": on, "memory": on, "stacks": on, "modules": on, "graphs": on, "syncs": on, "lines": on}
    flags = [f"--{'' if on else 'no-'}{name}" for name in [*switches, "exit"]]
    values = {"--out": "out", "--start-step": 2, "--steps": 1, "--ranks": 1, "--label": "run", "--size": 8}
    values |= {"--tokens-per-step": 6, "--samples-per-step": 3, "--metadata": "key=value"}
    options = [part for pair in values.items() for part in pair] if on else [f"{k}={v}" for k, v in values.items()]
    assert {*values, "-m", "--exit", *(f"--{name}" for name in switches)} == {
        option.opts[-1] for option in main.params if option.opts[0].startswith("-")
    }
    training = """
optimizer = torch.optim.SGD(model.parameters())
for _ in range(4):
    model(x).sum().backward()
    optimizer.step()
assert sys.argv[1:] == ["--lr", "1"]
"""
    (tmp_path / "job.py").write_text(PRELUDE + training)
    python(*TORCHRUN, "-m", "capture", *flags, *options, *(["job.py"] if on else ["-m", "job"]), "--lr", 1, **LOOPBACK)
    (path,) = (tmp_path / "out").iterdir()
    trace = read(path)
    assert (path.name, trace.steps) == ("run_8_rank1.pt.trace.json.gz", [2])
    assert trace.facts["options"] == switches | {"syncs": False}  # a job on the CPU has no streams
    assert [trace.facts[key] for key in ("tokens_per_step", "samples_per_step", "user")] == [6, 3, {"key": "value"}]


@pytest.mark.parametrize("flag", ["-h", "--help"])
def test_torchruns_parser_leaves_the_help_flags_to_capture(flag):
    from torch.distributed.run import parse_args

    assert parse_args(["-m", "capture", flag]).training_script_args == [flag]
