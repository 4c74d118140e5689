import pytest

import analyze
from tests.compare.jobs import MadeJob


@pytest.mark.parametrize("side", ["host", "gpu"])
def test_a_range_inside_its_namesake_counts_once(tmp_path, side):
    """Rank 2 spends 700 more in `visit`, which calls itself through `child`."""
    job = MadeJob(4)
    for _ in range(3):
        job.all_compute([1000] * 4)
        start = job.now[2]
        for depth, name in enumerate(["visit", "child", "visit"]):
            job.traces[2].range(name, start + depth / 10, 700 - depth / 5)
        if side == "gpu":
            job.compute(2, 702, op="aten::sort")  # its kernel takes 700
            job.traces[2].call("cudaStreamSynchronize", start + 5, 697)
        else:
            job.now[2] += 700
        job.all_reduce()
        job.end_step()
    places = analyze.ranks(job.write(tmp_path)).table("straggler_places")
    assert places.filter(side=side, kind="range", place="visit")["per_step_us"].item() == pytest.approx(700, abs=0.01)
