"""Recording waits, with a stand-in for CUPTI. test_capture_gpu.py has the real one."""

import ctypes
import os
from pathlib import Path

import pytest
import torch

import capture
from capture import profiler, syncs

ONE_BUFFER = ("SetAttribute", 9, 1, 0)  # the per-thread attribute is one byte, set to 0
UNTIMED = ("EnableCudaEventDeviceTimestamps", 0)
ASK, STOP_ASKING = ("Enable", 36), ("Disable", 36)
ARM_WITH, ARM_WITHOUT, STOP = ("arm", True), ("arm", False), ("stop",)


class Cupti:
    """Notes its calls, and those of torch's profiler, in order."""

    def __init__(self):
        self.calls, self.refused, self.absent = [], (), ()

    def __getattr__(self, name):
        name = name.removeprefix("cuptiActivity")
        if name in self.absent:
            raise AttributeError(name)

        def call(*arguments):
            self.calls.append((name, *(value if isinstance(value, int) else value[0] for value in arguments)))
            return int(name in self.refused)

        return call


@pytest.fixture
def cupti(monkeypatch):
    fake = Cupti()

    class Noted(profiler.profile):
        def prepare_trace(self):
            fake.calls.append(("arm", self.experimental_config is not None))
            super().prepare_trace()

        def stop_trace(self):
            fake.calls.append(STOP)
            super().stop_trace()

    monkeypatch.setattr(profiler, "profile", Noted)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(syncs, "gpus_in_use", lambda: [0])
    monkeypatch.setattr(syncs, "_kinetos_cupti", lambda: fake)
    return fake


@pytest.fixture
def says_syncs(tmp_path, read):
    def record(**options):
        return read(capture.trace(lambda: torch.ones(2), tmp_path, warmup=4, **options)).facts["options"]["syncs"]

    return record


def test_cupti_is_asked_for_untimed_events_only_while_the_profiler_is_armed(cupti, says_syncs):
    assert says_syncs()
    assert cupti.calls == [ONE_BUFFER, ARM_WITH, UNTIMED, ASK, STOP_ASKING, STOP]


def test_a_window_that_never_starts_leaves_cupti_as_it_was(cupti, tmp_path):
    with capture.Window(tmp_path, start=1):
        pass
    assert cupti.calls[-3:] == [ASK, STOP_ASKING, STOP]


@pytest.mark.parametrize("trouble", ["refused", "absent"])
def test_events_that_would_be_timed_are_not_asked_for(cupti, says_syncs, trouble):
    setattr(cupti, trouble, [UNTIMED[0]])
    assert says_syncs()
    assert not {ASK, STOP_ASKING} & set(cupti.calls)


def test_a_refusal_is_not_undone(cupti, says_syncs):
    cupti.refused = [ASK[0]]
    assert says_syncs()
    assert cupti.calls[-2:] == [ASK, STOP]


def test_without_cupti_the_waiting_streams_are_still_recorded(cupti, says_syncs, monkeypatch):
    monkeypatch.setattr(syncs, "_kinetos_cupti", lambda: None)
    assert says_syncs()
    assert cupti.calls == [ARM_WITH, STOP]


@pytest.mark.parametrize(
    ("cuda", "recorded"), [("11.8", True), ("12.6", True), ("12.8", False), ("12.9", False), (None, False)]
)
def test_other_builds_leave_cupti_alone(cupti, says_syncs, monkeypatch, cuda, recorded):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert says_syncs() == recorded
    assert cupti.calls == [("arm", recorded), STOP]


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [("gpus_in_use", list), ("find", lambda name: None), ("find", lambda name: lambda verbose=False: None)],
    ids=["no_gpu_in_use", "no_config", "no_switch_in_the_config"],
)
def test_where_waits_cannot_be_recorded_nothing_is_said(cupti, says_syncs, monkeypatch, capsys, name, stand_in):
    monkeypatch.setattr(syncs, name, stand_in)
    assert not says_syncs()
    assert cupti.calls == [ARM_WITHOUT, STOP]
    assert capsys.readouterr().err.count("capture: ") == 1  # that it wrote the trace


def test_the_argument_wins_over_the_variable(cupti, says_syncs, monkeypatch):
    assert not says_syncs(syncs=False)
    monkeypatch.setenv("CAPTURE_SYNCS", "0")
    assert not says_syncs()
    assert cupti.calls == [ARM_WITHOUT, STOP] * 2
    assert says_syncs(syncs=True)


@pytest.mark.parametrize(("flag", "recorded"), [("", True), ("--no-syncs", False)])
def test_the_command_has_a_flag(cupti, run, result, flag, recorded):
    run("for _ in range(6): model(x)", f"--start 3 {flag} job.py")
    assert result().facts["options"]["syncs"] == recorded


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of what is loaded")
def test_looking_for_cupti_reaches_torchs_libraries_and_loads_none():
    def loaded():
        return {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if ".so" in line}

    before = loaded()
    assert isinstance(syncs._kinetos_cupti().aoti_torch_device_type_cpu, ctypes._CFuncPtr)  # beside Kineto, in libtorch
    assert loaded() == before


def test_cupti_is_out_of_reach_where_a_library_cannot_be_opened_without_loading(monkeypatch):
    monkeypatch.delattr(os, "RTLD_NOLOAD", raising=False)
    assert syncs._kinetos_cupti() is None
