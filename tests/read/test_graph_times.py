"""ROCm's tracer can attach the times of a graph's kernels to the wrong names."""

import random

import pytest

from tests.builders import A100, TraceBuilder, by, codes

MI300X = {"id": 0, "name": "AMD Instinct MI300X", "computeMajor": 9, "computeMinor": 4, "numSms": 304, "warpSize": 64}
LAYER = {"rms_norm": 4, "qkv_gemm": 20, "attention": 40, "out_gemm": 15, "add_rms_norm": 5}
LAYER |= {"up_gemm": 90, "silu": 9, "down_gemm": 45}
LAYERS = 8


def replay(device, shift):
    """From the second layer on, each name has the time of the kernel `shift` places later."""
    times, now = [], 10
    for dur in LAYERS * list(LAYER.values()):
        times.append((now, dur))
        now += dur
    first, later = times[: len(LAYER)], times[len(LAYER) :]
    trace = TraceBuilder(device)
    trace.step(0, 0, 5)
    correlation = trace.call("hipGraphLaunch", 0)
    for name, (start, dur) in zip(LAYERS * list(LAYER), first + later[shift:] + later[:shift], strict=True):
        trace.kernel(name, start, dur, correlation=correlation)
    return trace


def test_times_go_back_to_their_kernels(tmp_path):
    result = replay(MI300X, shift=3).load(tmp_path)
    assert by(result, "kernels", "kernel", "gpu_us") == {name: LAYERS * dur for name, dur in LAYER.items()}
    assert (result.summary["layers"], "mixed_up_times" in codes(result)) == (LAYERS, True)


@pytest.mark.parametrize("seed", range(3))
def test_a_file_that_only_lists_its_events_in_another_order_is_left_alone(tmp_path, seed):
    trace = replay(MI300X, shift=0)
    random.Random(seed).shuffle(trace.events)
    result = trace.load(tmp_path)
    assert by(result, "kernels", "kernel", "gpu_us") == {name: LAYERS * dur for name, dur in LAYER.items()}
    assert "mixed_up_times" not in codes(result)


def test_cuptis_records_are_taken_as_they_are(tmp_path):
    assert "mixed_up_times" not in codes(replay(A100, shift=3).load(tmp_path))
