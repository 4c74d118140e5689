import time

import pytest
import torch

import capture
from capture.devices import gpus_in_use


@pytest.fixture
def spend(monkeypatch):
    """Stops the wall clock; the returned function moves it on by so many milliseconds."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def move(ms):
        now[0] += ms / 1e3

    return move


def test_benchmark_reports_the_calls_after_the_warm_up(spend):
    times = iter([900, 500, 4, 1, 2, 3, 10])
    timing = capture.benchmark(lambda: spend(next(times)), warmup=2, repeats=5)
    assert timing.samples_ms == pytest.approx((4, 1, 2, 3, 10))
    assert (timing.min_ms, timing.median_ms, timing.mean_ms, timing.max_ms) == pytest.approx((1, 3, 4, 10))
    assert [timing.quantile_ms(q) for q in (0, 0.25, 0.875, 1)] == pytest.approx([1, 2, 7, 10])
    assert timing.iterations_per_s == pytest.approx(250)
    assert str(timing).startswith("median 3 ms (min 1, mean 4, max 10; 5 runs), 250.0 iterations/s")


@pytest.mark.parametrize(
    ("limits", "count"),
    [
        ({}, 4),
        ({"seconds": 2}, 7),
        ({"seconds": 0.001}, 1),
        ({"repeats": 9}, 9),
        ({"repeats": 9, "seconds": 0.5}, 2),
        ({"repeats": 3, "seconds": 5}, 3),
    ],
)
def test_benchmark_stops_at_the_count_or_the_budget(spend, limits, count):
    assert len(capture.benchmark(lambda: spend(300), **limits).samples_ms) == count


@pytest.mark.parametrize("leaves", [lambda net: net, lambda net: net.parameters(), lambda net: net.head.weight])
def test_gradients_are_none_before_every_call(net, x, leaves):
    net(x).sum().backward()
    seen = []

    def step():
        seen.append(net.head.weight.grad)
        net(x).sum().backward()

    capture.benchmark(step, warmup=2, repeats=2, reset_grads=leaves(net))
    assert seen == [None] * (5 if gpus_in_use() else 4)  # on a GPU, one more call finds the peak


@pytest.mark.parametrize("limits", [{"repeats": 0}, {"seconds": 0}, {"warmup": -1}])
def test_benchmark_names_a_bad_limit(limits):
    with pytest.raises(ValueError, match=f"{next(iter(limits))} must be"):
        capture.benchmark(list, **limits)


def test_a_quantile_is_a_fraction():
    with pytest.raises(ValueError, match="from 0 to 1, not 95"):
        capture.benchmark(list, repeats=1).quantile_ms(95)


def test_regions_give_time_and_share_per_step(spend):
    timer = capture.RegionTimer()
    with timer.region("loss"):
        spend(1000)  # warm-up
    for rest in (10, 18):
        with timer.step():
            spend(rest)
            for _ in range(3):
                with timer.region("loss"):
                    spend(1)
                    with timer.region("head"):
                        spend(1)
    results = {name: (region.ms, region.calls, region.share) for name, region in timer.results().items()}
    assert results == {"loss": pytest.approx((6, 3, 0.3)), "head": pytest.approx((3, 3, 0.15))}
    assert timer.step_ms == pytest.approx(20)
    assert "loss: 6.000 ms, 30.0% of the step" in str(timer)


def test_a_step_that_raises_is_not_counted():
    timer = capture.RegionTimer()
    with pytest.raises(RuntimeError, match="steps cannot nest"), timer.step():
        with timer.region("lost"):
            pass
        with timer.step():
            pass
    assert (timer.step_ms, timer.results()) == (None, {})
    with timer.step(), timer.region("kept"):
        pass
    assert list(timer.results()) == ["kept"]


def test_a_region_is_a_range_in_a_trace(tmp_path, read):
    def step():
        with capture.RegionTimer().region("loss"):
            torch.ones(1)

    assert read(capture.trace(step, tmp_path)).names("loss") == ["loss"]
