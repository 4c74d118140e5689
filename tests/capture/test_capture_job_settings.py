"""What capture records beside the ops: settings, garbage collections and slow library calls."""

import gc
import io
import sys

import pytest
import torch
from torch import save as imported_save
from torch.profiler import record_function
from torch.utils.data import DataLoader

import capture


@pytest.fixture
def traced(tmp_path, read):
    return lambda step: read(capture.trace(step, tmp_path, warmup=1, calls=2))


def holds(outer, inner):
    return outer["ts"] <= inner["ts"] and inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"]


def test_torchs_defaults(traced, net, x):
    settings = traced(lambda: net(x)).facts["settings"]
    assert settings.pop("cpu_cores") >= 1
    off = dict.fromkeys(["anomaly_mode", "launch_blocking", "deterministic", "cudnn_benchmark", "matmul_tf32"], False)
    assert settings == off | {"fill_uninitialized_memory": True, "cudnn_tf32": True, "frameworks": [], "loaders": []}


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("mode", [torch.autograd.detect_anomaly, lambda: torch.autograd.set_detect_anomaly(True)])
def test_anomaly_mode_around_a_part_of_the_step(traced, net, x, mode):
    def step():
        with mode():
            loss = net(x).sum()
        loss.backward()

    assert traced(step).facts["settings"]["anomaly_mode"] is True


SWITCHES = """
import os, sys, torch, capture
os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
torch.backends.cudnn.benchmark = True
torch._C._set_deterministic_algorithms(True)
torch.backends.cuda.matmul.allow_tf32 = True
capture.trace(lambda: torch.ones(1), "old", warmup=1)
if hasattr(torch.backends.cudnn, "conv"):
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    torch.backends.cudnn.conv.fp32_precision = "ieee"
else:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
capture.trace(lambda: torch.ones(1), "new", warmup=1)
print(torch.cuda.is_initialized(), "safetensors" in sys.modules, "torch.distributed.checkpoint" in sys.modules)
"""


def test_switches_by_either_of_torchs_interfaces(python, tmp_path, read):
    assert python("-c", SWITCHES).stdout.split()[1:] == ["False", "False"]
    old, new = (read(tmp_path / name / "trace.pt.trace.json.gz").facts["settings"] for name in ("old", "new"))
    assert all(old[name] for name in ("launch_blocking", "cudnn_benchmark", "deterministic", "matmul_tf32"))
    assert (new["matmul_tf32"], new["cudnn_tf32"]) == (False, False)


def test_loaders_that_gave_batches_the_busiest_first(traced):
    rare, busy = (iter(DataLoader(range(100), batch_size=size)) for size in (3, 5))
    iter(DataLoader(range(100), batch_size=7))
    loaders = traced(lambda: (next(rare), next(busy), next(busy))).facts["settings"]["loaders"]
    plain = {"num_workers": 0, "pin_memory": False, "persistent_workers": False, "prefetch_factor": None}
    assert loaders == [plain | {"batch_size": 5}, plain | {"batch_size": 3}]


def test_a_collection_lies_within_what_caused_it(traced):
    def step():
        with record_function("collecting"):
            gc.collect(0)

    gc.disable()
    try:
        trace = traced(step)
    finally:
        gc.enable()
    pairs = list(zip(trace.named("collecting"), trace.named("Python GC"), strict=True))
    assert [(holds(outer, inner), inner["tid"] - outer["tid"]) for outer, inner in pairs] == [(True, 0)] * 2


def test_recording_lines_brings_no_collection_nearer(traced):
    def step():
        for _ in range(5_000):
            torch.ones(1)

    def collected_step():
        gc.collect(0)
        step()

    assert len(traced(collected_step).named("Python GC")) == 2


def test_ranges_around_library_calls(traced, x):
    def step():
        torch.save(x, io.BytesIO())
        imported_save(x, io.BytesIO())
        torch.cuda.empty_cache()

    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()
    originals = (torch.save, imported_save, torch.cuda.empty_cache)
    assert traced(step).names("call/") == ["call/torch.save", "call/torch.save", "call/torch.cuda.empty_cache"] * 2
    assert (torch.save, imported_save, torch.cuda.empty_cache) == originals


def test_only_a_collection_that_is_called_for_has_a_range(traced):
    found = []

    def step():
        gc.collect()
        cycle = []
        cycle.append(cycle)
        del cycle
        found.append(gc.collect(generation=0))
        return [[] for _ in range(2 * gc.get_threshold()[0])]

    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset()
    original, trace = gc.collect, traced(step)
    calls = trace.named("call/gc.collect")
    called = [any(holds(call, collection) for call in calls) for collection in trace.named("Python GC")]
    assert (len(calls), called.count(True), False in called) == (4, 4, True)
    assert (set(found), gc.collect) == ({1}, original)


@pytest.mark.filterwarnings("ignore")
def test_ranges_around_other_ways_to_save(traced, x, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")

    def step():
        safetensors.save_file({"x": x}, tmp_path / "x.safetensors")
        checkpoint.save({"x": x}, checkpoint_id=tmp_path / "x")

    assert {"call/safetensors.save_file", "call/torch.distributed.checkpoint.save"} <= set(traced(step).names("call/"))
