"""The mechanism through which capture observes other code."""

import os
import signal
import sys
import types

import pytest

from capture.patches import Patches


class Library:
    def work(self, size, *more, **options):
        if size < 0:
            raise KeyError(size)
        return size, more, options


ORIGINAL = Library.work


def test_arguments_that_the_observer_does_not_know_are_forwarded():
    seen = []

    def observer(_library, size):
        seen.append(size)
        seen.append((yield))

    with Patches("nothing") as patches:
        patches.observe(Library, "work", observer)
        assert Library().work(1, 2, new=3) == (1, (2,), {"new": 3})
    assert seen == [1, (1, (2,), {"new": 3})]
    assert Library.work is ORIGINAL


def fails_before():
    raise ValueError("before")


def fails_after():
    yield
    raise ValueError("after")


def wants_too_much(_library, _size, _missing):
    pass


@pytest.mark.parametrize("observer", [fails_before, fails_after, wants_too_much])
def test_an_observer_that_fails_is_reported_once_and_undone(capsys, observer):
    patches = Patches("the feature is lost")
    patches.observe(Library, "work", observer)
    assert [Library().work(size)[0] for size in (1, 2)] == [1, 2]
    assert capsys.readouterr().err.count("the feature is lost") == 1
    assert Library.work is ORIGINAL


def test_the_calls_own_error_passes_and_the_observer_cleans_up():
    seen = []

    def observer():
        try:
            yield
            seen.append("returned")
        finally:
            seen.append("ended")

    with Patches("nothing") as patches, pytest.raises(KeyError):
        patches.observe(Library, "work", observer)
        Library().work(-1)
    assert (seen, patches.failed) == (["ended"], False)


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_an_error_from_the_jobs_signal_handler_is_not_taken_for_ours():
    def time_out(*_):
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        with Patches("nothing") as patches, pytest.raises(TimeoutError):
            patches.observe(Library, "work", lambda: signal.raise_signal(signal.SIGUSR1))
            Library().work(1)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_observers_are_undone_in_any_order_and_an_inherited_method_stays_inherited():
    class Child(Library):
        pass

    seen, first, second = [], Patches("nothing"), Patches("nothing")
    first.observe(Child, "work", lambda: seen.append("first"))
    second.observe(Child, "work", lambda: seen.append("second"))
    first.undo()
    Child().work(1)
    second.undo()
    assert (seen, "work" in vars(Child)) == (["second"], False)


def test_a_wrapper_that_the_job_adds_is_kept():
    seen, module = [], types.SimpleNamespace(work=lambda: 1)
    with Patches("nothing") as patches:
        patches.observe(module, "work", lambda: seen.append("ours"))
        ours = module.work
        module.work = lambda: ours() + 1
    assert (module.work(), seen) == (2, [])


def test_a_module_is_observed_once_the_program_imports_it(tmp_path, monkeypatch):
    (tmp_path / "late_library.py").write_text("def work(): return 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen, finders = [], list(sys.meta_path)
    with Patches("nothing") as patches:
        patches.observe("late_library", "work", lambda: seen.append("called"))
        patches.observe("never_imported", "work", fails_before)
        assert "late_library" not in sys.modules
        library = __import__("late_library")
        assert (library.work(), seen) == (1, ["called"])
    del sys.modules["late_library"]
    assert (sys.meta_path, "exec_module" in vars(library.__loader__)) == (finders, False)
