"""The window's peaks, with a stand-in for the GPU's allocator. test_capture_gpu.py has the real one."""

import json

import pytest
import torch

from capture import memory

KINDS = ("allocated", "reserved", "inactive_split")


def stats(current, peak):
    return {f"{kind}_bytes.all.{key}": value for kind in KINDS for key, value in [("current", current), ("peak", peak)]}


def event(device, allocated):
    totals = {"Total Reserved": 2 * allocated, "Total Allocated": allocated, "Bytes": 1, "Device Id": device}
    return {"ph": "i", "name": "[memory]", "ts": 1, "args": totals}


@pytest.mark.parametrize(
    ("events", "peak_after", "peaks"),
    [
        ([event(0, 300), event(0, 150), event(1, 700), event(-1, 800)], 900, [300, 600]),
        ([], 900, [120, 120]),  # a replayed graph allocates nothing
        (None, 900, [None, None]),  # the process's peak is from before the window
        (None, 950, [950, 950]),
    ],
)
def test_the_peak_is_the_windows_own_or_unknown(tmp_path, monkeypatch, events, peak_after, peaks):
    readings = iter([stats(120, 900), stats(100, peak_after)])
    monkeypatch.setattr(memory, "main_gpu", lambda: 0)
    monkeypatch.setattr(torch.cuda, "memory_stats", lambda _: next(readings))
    monkeypatch.delattr(torch.cuda, "reset_peak_memory_stats")
    (tmp_path / "trace").write_text(json.dumps({"traceEvents": events or []}, indent=1))
    watch = memory.MemoryWatch(has_events=events is not None)
    watch.stop()
    facts = watch.facts(tmp_path / "trace")
    assert [facts["peak_allocated_bytes"], facts["peak_reserved_bytes"]] == peaks
