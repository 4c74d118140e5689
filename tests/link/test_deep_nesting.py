"""Ranges, ops, frames and modules that nest as a recursion does."""

import random
from collections import Counter

import polars as pl
import pytest

from analyze import AnalyzeError
from analyze.link.modules.tree import MOST_DEPTH
from tests.builders import AUTOGRAD, TraceBuilder, by, linked

KERNEL_US = 5


def nested(names, cat="user_annotation"):
    """One kernel at each level."""
    trace, starts = TraceBuilder(), []
    for _ in names:
        starts.append(trace.now)
        trace.now += 1
        trace.run("aten::add", gpu=KERNEL_US)
    for name, start in reversed(list(zip(names, starts, strict=True))):
        trace.now += 1
        trace.event(cat, name, start, trace.now - start)
    return trace


def test_deep_ranges_are_summed_in_tables_no_longer_than_the_trace(tmp_path, monkeypatch):
    depth, heights, concat = 1000, [], pl.concat

    def measured(*args, **options):
        whole = concat(*args, **options)
        heights.append(len(whole) if isinstance(whole, pl.DataFrame) else 0)
        return whole

    monkeypatch.setattr(pl, "concat", measured)
    totals = by(nested([f"r{level}" for level in range(depth)]).load(tmp_path), "ranges", "range", "total_gpu_us")
    assert totals == {f"r{level}": KERNEL_US * (depth - level) for level in range(depth)}
    assert depth <= max(heights) <= 20 * depth  # a row for each launch and range around it would make 500 times


def test_a_range_inside_its_namesake_counts_once(tmp_path):
    ranges = nested(["walk", "visit"] * 3).load(tmp_path).table("ranges")
    # A level takes 12 us on the host: its op, and one on each side.
    expected = [("walk", 3, 6 * KERNEL_US, 6 * 12), ("visit", 3, 5 * KERNEL_US, 5 * 12)]
    assert ranges.select("range", "calls", "total_gpu_us", "total_cpu_us").rows() == expected


@pytest.mark.parametrize("seed", range(4))
def test_backward_work_counts_once_for_each_name_around_it_its_origin_and_the_wait(tmp_path, seed):
    rng, trace, expected, forward = random.Random(seed), TraceBuilder(), Counter(), []

    def some_ranges(work, around=(), tid=1):
        if len(around) == 4 or (around and rng.random() < 0.3):
            return work(around)
        for name in rng.choices("abcdef", k=2):
            with trace.inside(name, tid=tid):
                some_ranges(work, (*around, name), tid)
        return None

    def run_forward(around):
        trace.run("aten::mm", gpu=1, seq=len(forward))
        forward.append(around)
        expected.update(set(around))

    def run_backward(waiting):
        seq, start = rng.randrange(len(forward)), trace.now
        trace.now += 1

        def launch(around):
            trace.run("aten::mm", gpu=1, tid=AUTOGRAD)
            expected.update({*waiting, *around, *forward[seq]})

        some_ranges(launch, tid=AUTOGRAD)
        trace.now += 1
        trace.node("MmBackward0", start, trace.now - start, seq)

    some_ranges(run_forward)
    some_ranges(run_backward)
    assert by(trace.load(tmp_path), "ranges", "range", "total_gpu_us") == expected


def test_deep_ops_keep_their_totals(tmp_path):
    totals = by(
        nested([f"lib::f{level}" for level in range(1000)], "cpu_op").load(tmp_path), "ops", "op", "total_gpu_us"
    )
    assert (totals["lib::f0"], totals["lib::f990"]) == (1000 * KERNEL_US, 10 * KERNEL_US)


@pytest.mark.parametrize(
    ("cat", "name"),
    [
        ("python_function", lambda level: "nn.Module: Cell_0"),
        ("user_annotation", lambda level: f"module/other/cell{level}x"),
        ("user_annotation", lambda level: "module/other/cell" + ".next" * level),
    ],
    ids=["frames", "ranges", "paths"],
)
def test_modules_nest_as_deep_as_python_lets_them_and_no_deeper(tmp_path, cat, name):
    deepest = nested(list(map(name, range(MOST_DEPTH))), cat).write(tmp_path / "deepest.json")
    assert linked(deepest).modules.height == MOST_DEPTH > 1000 / 3
    with pytest.raises(AnalyzeError, match=rf"trace\.json: its modules nest more than {MOST_DEPTH} levels.*Record"):
        nested(list(map(name, range(MOST_DEPTH + 1))), cat).load(tmp_path)
