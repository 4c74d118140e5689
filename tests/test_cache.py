import csv
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest
from msgspec.structs import asdict
from polars.testing import assert_frame_equal

import analyze
from analyze.link.linker import link
from analyze.model.options import Options
from analyze.names.interpret import interpret
from analyze.read.reader import read_trace
from analyze.run import cache, pipeline
from tests.builders import SAMPLES, TraceBuilder


def write(path, gpu):
    trace = TraceBuilder(padding="x" * cache.SMALLEST_PLAIN_BYTES)
    for step in range(2):
        with trace.inside(f"ProfilerStep#{step}"):
            trace.run("aten::mm", gpu=gpu, dims=[[2, 3], [3, 4]])
    return trace.write(path)


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield write(tmp_path / "trace.json", gpu=5)
    cache.finish_storing()


def entries():
    cache.finish_storing()
    return set(cache.folder().iterdir())


def assert_same(left, right):
    assert (left.summary, left.warnings, left._repr_markdown_()) == (
        right.summary,
        right.warnings,
        right._repr_markdown_(),
    )
    for name in left.tables:
        assert_frame_equal(left.table(name), right.table(name))


def test_later_questions_do_not_read_the_trace(trace, monkeypatch):
    expected = analyze.load(trace, steps=1, cache=False)
    assert not cache.folder().exists()
    first = analyze.load(trace)
    monkeypatch.delattr(pipeline, "_link")
    assert_same(analyze.load(trace), first)
    assert_same(analyze.load(trace, steps=1), expected)


def test_a_question_that_was_answered_needs_no_events(trace, monkeypatch):
    expected = analyze.load(trace, cache=False)
    assert_same(analyze.load(trace), expected)
    monkeypatch.delattr(pipeline.TraceSource, "scope")
    assert_same(analyze.load(trace), expected)


def test_answers_about_a_trace_are_not_mixed_with_those_about_its_successor(trace):
    analyze.load(trace)
    result = analyze.load(trace)
    cache.finish_storing()
    shutil.rmtree(cache.folder())
    write(trace, gpu=6)
    with pytest.raises(analyze.AnalyzeError, match=r"trace\.json: it has changed"):
        result.table("kernels")


def test_a_changed_trace_of_the_same_size_and_date(trace):
    assert analyze.load(trace).summary["kernel_time_us"] == 10
    before = trace.stat()
    os.utime(write(trace, gpu=6), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert analyze.load(trace).summary["kernel_time_us"] == 12


def test_changed_rules(trace, tmp_path):
    for label in ("other", "memory"):
        (tmp_path / "rules.toml").write_text(f"[[rule]]\nclass = '{label}'\nop = 'mm'")
        assert analyze.load(trace, rules=tmp_path / "rules.toml").table("classes")["class"].to_list() == [label]


def in_the_middle(old):
    middle = len(old) // 2
    return old[:middle] + bytes(byte ^ 1 for byte in old[middle : middle + 200]) + old[middle + 200 :]


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-99], in_the_middle])
def test_a_damaged_entry(trace, damage):
    first = analyze.load(trace, cache=False)
    assert_same(analyze.load(trace), first)
    for entry in entries():
        entry.write_bytes(damage(entry.read_bytes()))
    assert_same(analyze.load(trace), first)


def test_a_folder_that_cannot_be_written(trace, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(trace))
    assert analyze.load(trace).summary["kernel_time_us"] == 10


def test_the_least_recently_used_entries_go(trace, tmp_path, monkeypatch):
    def entries_after_loading(path):
        analyze.load(path)
        return entries()

    first = entries_after_loading(trace)
    second = entries_after_loading(write(tmp_path / "second.json", gpu=6)) - first
    room_for_two = 2.2 * sum(entry.stat().st_size for entry in first)
    for entry in first | second:
        os.utime(entry, (0, entry.stat().st_size + (0 if entry in first else 10**6)))  # no two at the same time
    analyze.load(trace)._source.scope()  # reads both entries of the first trace

    monkeypatch.setattr(cache, "MOST_BYTES", room_for_two)
    left = entries_after_loading(write(tmp_path / "third.json", gpu=7))
    assert len(first) == len(second) == len(left - first) == 2
    assert first <= left and not second & left


def test_the_number_of_entries_is_bounded(trace, monkeypatch):
    result = analyze.load(trace)
    for name in result.tables:
        result.table(name)
    assert len(entries()) > 5
    monkeypatch.setattr(cache, "MOST_ENTRIES", 5)
    entry = cache.cache_for([trace], [], Options())
    entry.store(42, "one more question")
    assert len(entries()) == 5
    assert entry.load(int, "one more question") == 42


def test_two_runs_at_once(trace, run_analyze):
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda _: run_analyze(trace, "--format", "json"), range(4)))
    uncached = json.loads(run_analyze(trace, "--format", "json", "--no-cache").stdout)
    assert uncached["summary"]["kernel_time_us"] == 10
    assert [(run.returncode, json.loads(run.stdout)) for run in runs] == [(0, uncached)] * 4
    assert {entry.suffix for entry in cache.folder().iterdir()} == {".zip"}


# The disk takes no entry before standard input is closed, and none at all within the patience at the program's end.
ON_A_SLOW_DISK = """
import sys, threading, time
from analyze.cli import main
from analyze.run import cache

def slowly(*entry, write=cache._write):
    sys.stdin.read()
    threading.main_thread().join()
    time.sleep(20 * cache._PATIENCE_S)
    write(*entry)

cache._write = slowly
main()
"""


@pytest.mark.slow
def test_a_slow_disk_holds_up_no_report_and_gets_only_the_entry_that_was_begun(trace, monkeypatch):
    command = [sys.executable, "-c", ON_A_SLOW_DISK, trace, "--table", "summary", "--format", "csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        (summary,) = csv.DictReader([run.stdout.readline(), run.stdout.readline()])
        assert float(summary["kernel_time_us"]) == 10
        assert not cache.folder().exists()
    assert run.returncode == 0
    assert [entry.suffix for entry in entries()] == [".zip"]
    monkeypatch.delattr(pipeline, "_link")
    assert analyze.load(trace).summary["kernel_time_us"] == 10


def test_events_come_back_from_the_cache_as_they_went_in(trace):
    linked = link(interpret(read_trace(SAMPLES / "generate_stacks.pt.trace.json.gz")), [], None)
    entry = cache.TraceCache([], "any fingerprint", [], Options())
    entry.store_linked(linked)
    cache.finish_storing()
    for name, loaded in asdict(entry.load_linked()).items():
        stored = getattr(linked, name)
        if isinstance(stored, pl.DataFrame | pl.Series):
            assert type(loaded) is type(stored)
            assert_frame_equal(pl.DataFrame(loaded), pl.DataFrame(stored))
        else:
            assert loaded == stored


def test_a_cached_report_keeps_its_unprofiled_samples(trace):
    builder = TraceBuilder(
        padding="x" * cache.SMALLEST_PLAIN_BYTES,
        kinetoscope={"unprofiled_step_us": 100, "unprofiled_steps_us": [99, 101]},
    )
    builder.run("aten::mm")
    analyze.diff(builder.write(trace), trace)
    # Each side's variance is 2, so the standard error is the root of 2; t is 4.303 for 2 degrees of freedom.
    assert analyze.diff(trace, trace).summary["noise"] == pytest.approx(4.303 * 2**0.5 / 100)
