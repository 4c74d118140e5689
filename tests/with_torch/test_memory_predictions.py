"""Predicted peaks against torch's own, for models that really run with the change. The host stands in for a GPU."""

import json
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.profiler import profile, record_function
from torch.utils.checkpoint import checkpoint

import analyze
from capture import module_ranges
from tests.builders import A100, by

WIDTH = 128


class Residual(nn.Module):
    def __init__(self, *parts):
        super().__init__()
        self.body = nn.Sequential(*parts)

    def forward(self, x):
        return x + self.body(x)


class Model(nn.Module):
    def __init__(self, stem, block, head, checkpointed):
        super().__init__()
        self.stem, self.layers, self.head = stem, nn.ModuleList(block() for _ in range(4)), head
        self.checkpointed = checkpointed

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x)
        return self.head(x).flatten(1)


def mlp():
    return Residual(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


def convolution():
    return Residual(nn.Conv2d(16, 16, 3, padding=1), nn.GroupNorm(2, 16), nn.SiLU(), nn.Conv2d(16, 16, 1))


# The stem, a block, the head, and a sample's shape. With 512 samples, the first one's activations have weights' shapes.
MODELS = {
    "rows": (lambda: nn.Linear(WIDTH, WIDTH), mlp, lambda: nn.Linear(WIDTH, 10), (WIDTH,), 512),
    "tokens": (lambda: nn.Linear(WIDTH, WIDTH), mlp, lambda: nn.Linear(WIDTH, 1), (96, WIDTH), 12),
    "images": (lambda: nn.Conv2d(3, 16, 3), convolution, lambda: nn.AdaptiveAvgPool2d(1), (3, 34, 34), 12),
}


def recorded(folder, name, factor=1, checkpointed=False):
    """The result for two steps, and the parameters' bytes. The host's allocator counts from the profiler's start."""
    stem, block, head, shape, batch = MODELS[name]
    model = Model(stem(), block, head(), checkpointed)
    optimizer, batch = torch.optim.AdamW(model.parameters(), foreach=True), int(batch * factor)

    def step():
        nn.functional.cross_entropy(model(torch.ones(batch, *shape)), torch.zeros(batch, dtype=torch.long)).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with module_ranges(model), profile(profile_memory=True, record_shapes=True) as profiler:
        for number in range(2):
            with record_function(f"ProfilerStep#{number}"):
                step()
    path = folder / f"{name}_{factor}_{checkpointed}.json"
    profiler.export_chrome_trace(str(path))
    weights = sum(parameter.nbytes for parameter in model.parameters())
    path.write_text(json.dumps(on_a_gpu(json.loads(path.read_text()), 3 * weights)))
    return analyze.load(path), weights


def on_a_gpu(trace, older):
    """With blocks rounded as CUDA's allocator does, and a kernel for each product."""
    events = sorted((event for event in trace["traceEvents"] if event["name"] == "[memory]"), key=lambda e: e["ts"])
    sizes = [-(-size // 512) * 512 if size > 0 else size // 512 * 512 for size in (e["args"]["Bytes"] for e in events)]
    for event, size, level in zip(events, sizes, accumulate(sizes), strict=True):
        event["args"] |= {"Bytes": size, "Total Allocated": older + level, "Device Type": 1, "Device Id": 0}
    products = [event for event in trace["traceEvents"] if event["name"].endswith(("mm", "convolution", "_backward"))]
    for number, op in enumerate(products, 1):
        launch = op | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": op["ts"] + 0.1, "dur": 0.1}
        kernel = launch | {"cat": "kernel", "name": "gemm", "pid": 0, "tid": 7, "ts": op["ts"] + 0.3}
        trace["traceEvents"] += [
            event | {"args": {"correlation": number, "device": 0, "stream": 7}} for event in (launch, kernel)
        ]
    return trace | {"deviceProperties": [A100]}


@pytest.mark.parametrize("name", MODELS)
def test_predicted_peaks(tmp_path, name):
    (plain, weights), (checkpointed, _) = recorded(tmp_path, name), recorded(tmp_path, name, checkpointed=True)
    most = by(plain, "memory_kinds", "kind", "most_bytes")
    assert [most["parameters"], most["gradients"], most["optimizer_state"] / 2] == pytest.approx([weights] * 3, rel=0.1)

    def error(result, action, really):
        return abs(
            result.whatif(apply=action).summary["predicted_peak_bytes"] / really.summary["peak_allocated_bytes"] - 1
        )

    assert error(plain, "batch_factor=4", recorded(tmp_path, name, 4)[0]) < 0.03
    assert error(plain, "checkpointing", checkpointed) < 0.1
    assert error(checkpointed, "no_checkpointing", plain) < 0.05
