import pytest

import analyze
from tests.builders import TraceBuilder


def sweep(tmp_path, cost, with_sizes=True):
    for size in (16, 2, 4):
        trace = TraceBuilder(kinetoscope={"size": size if with_sizes else None, "peak_allocated_bytes": 10 * size})
        trace.step(0, 0, cost(size))
        trace.kernel("flash_fwd", 0, 0.9 * cost(size), launch=0)
        trace.kernel("sgemm", 0.9 * cost(size), size, launch=1)
        trace.write(tmp_path / f"{size}.json")
    (tmp_path / "config.json").write_text("{}")
    return tmp_path


@pytest.mark.parametrize(("power", "regime"), [(0, "launch_bound"), (1, "linear"), (2, "quadratic")])
def test_regimes(tmp_path, power, regime):
    result = analyze.scaling(sweep(tmp_path, lambda size: 1000 * size**power))
    assert (result.summary["regime"], result.summary["exponent"]) == (regime, pytest.approx(power))
    assert result.summary["fastest_growing"] == "attention"
    assert result.table("sizes")["ratio"].to_list() == [None, 2**power, 4**power]
    assert result.table("growth").filter(group="memory")["exponent"].to_list() == [None, 1, 1]


@pytest.mark.parametrize(("sizes", "says"), [(None, "no size"), ([1, 2], "2 values for 3"), ([1, 1, 2], "differ")])
def test_bad_sizes(tmp_path, sizes, says):
    with pytest.raises(analyze.AnalyzeError, match=says):
        analyze.scaling(sweep(tmp_path, lambda size: 1000, with_sizes=False), sizes=sizes)


def test_measured_steps_decide_where_the_profiler_hides_the_growth(tmp_path):
    for size in (1, 4):
        trace = TraceBuilder(kinetoscope={"size": size, "unprofiled_step_us": 1000 * size})
        trace.step(0, 0, 5000)
        trace.kernel("sgemm", 0, 900 * size, launch=0)
        trace.write(tmp_path / f"{size}.json")
    summary = analyze.scaling(tmp_path).summary
    assert (summary["basis"], summary["regime"], summary["exponent"]) == ("unprofiled", "linear", pytest.approx(1))


def test_work_too_small_to_matter_is_not_named_as_growing_fastest(tmp_path):
    for size in (1, 2):
        trace = TraceBuilder(kinetoscope={"size": size})
        trace.run("aten::mm", "sgemm", gpu=10_000 * size)
        trace.run("aten::_flash_attention_forward", "flash_fwd", gpu=size**3)
        trace.write(tmp_path / f"{size}.json")
    summary = analyze.scaling(tmp_path).summary
    assert (summary["fastest_growing"], summary["fastest_exponent"]) == ("gemm", pytest.approx(1))
