import pytest

import analyze
from tests.builders import A100, TraceBuilder, by, codes


def run(tmp_path, name, mlp_times, op="aten::mm", kernel="sgemm", dims=None, **header):
    """Each step takes the MLP's time, 100 in attention and 20 idle."""
    trace = TraceBuilder(**header)
    for step, time in enumerate(mlp_times):
        start = trace.now
        with trace.inside("module/attention/attn"):
            trace.run("aten::_flash_attention_forward", "flash", gpu=100)
        with trace.inside("module/mlp/mlp"):
            trace.run(op, kernel, gpu=time, dims=dims)
        trace.now = start + time + 120
        trace.step(step, start, time + 120)
    return trace.write(tmp_path / name)


def test_a_change_is_per_step_and_adds_up(tmp_path):
    result = analyze.diff(run(tmp_path, "a.json", [880] * 5), run(tmp_path, "b.json", [1080] * 2))
    assert (result.summary["verdict"], result.summary["change"]) == ("slower", pytest.approx(0.2))
    assert result.table("waterfall").select("activity", "delta_us").row(0) == ("gemm", 200)
    assert result.table("waterfall")["delta_us"].sum() == 200
    assert result.table("modules").select("module", "delta_us", "within_noise").rows() == [
        ("mlp", 200, False),
        ("attn", 0, True),
    ]


@pytest.mark.parametrize(
    ("base", "new", "verdict"),
    [
        ([880] * 3, [890] * 3, "same"),
        ([880] * 3, [840] * 3, "faster"),
        ([780, 980] * 3, [820, 1020] * 3, "same"),
        ([780, 980], [820, 1020], "unsure"),
        ([880], [930], "unsure"),
        ([880], [1380], "slower"),
        ([880], [880], "same"),
    ],
)
def test_noise(tmp_path, base, new, verdict):
    result = analyze.diff(run(tmp_path, "a.json", base), run(tmp_path, "b.json", new))
    assert (result.summary["verdict"], "too_few_steps" in codes(result)) == (verdict, len(base) == 1)


def test_the_noise_is_a_95_percent_interval(tmp_path):
    result = analyze.diff(run(tmp_path, "a.json", [850, 880, 910]), run(tmp_path, "b.json", [890, 930, 970]))
    # Variances of 900 and 1600 over three steps each, and Student's t for 4 degrees of freedom.
    half_width = 2.776 * (900 / 3 + 1600 / 3) ** 0.5
    assert result.summary["noise"] == pytest.approx(half_width / 1000)
    mlp = result.table("modules").filter(module="mlp").row(0, named=True)
    assert (mlp["delta_us"], mlp["noise_us"], mlp["within_noise"]) == (50, pytest.approx(half_width, abs=0.001), True)


@pytest.mark.parametrize(("change", "verdict"), [(44, "same"), (47, "slower")])
def test_the_verdict_turns_at_the_noise(tmp_path, change, verdict):
    # A variance of 400 on both sides: 2.776 × the root of 800 / 3 is 45.3.
    base = [860, 880, 900]
    result = analyze.diff(run(tmp_path, "a.json", base), run(tmp_path, "b.json", [time + change for time in base]))
    assert result.summary["verdict"] == verdict


@pytest.mark.parametrize(("op", "status"), [("aten::mm", "other kernels"), ("triton_tem_fused_mm", "other ops")])
def test_a_swapped_kernel_is_a_change_and_not_a_removal(tmp_path, op, status):
    result = analyze.diff(run(tmp_path, "a.json", [880] * 2), run(tmp_path, "b.json", [480] * 2, op, "triton_tem_mm"))
    assert result.table("matches").select("module", "status", "delta_us").row(0) == ("mlp", status, -400)
    assert by(result, "kernels", "kernel", "status") == {"sgemm": "vanished", "triton_tem_mm": "new", "flash": "both"}


def test_changed_shapes_devices_and_options(tmp_path):
    base = run(tmp_path, "a.json", [880] * 2, dims=[[2, 3], [3, 4]])
    wider = run(tmp_path, "b.json", [880] * 2, dims=[[2, 3], [3, 8]], device=A100 | {"name": "NVIDIA A100-SXM4-80GB"})
    result = analyze.diff(base, wider)
    assert result.table("shapes").select("module", "new_shapes").rows() == [("mlp", "bf16[2,3] bf16[3,8]")]
    assert "different_devices" in codes(result)
    assert "different_options" in codes(analyze.diff(base, run(tmp_path, "c.json", [880] * 2)))


def test_unprofiled_times_decide_where_both_have_them(tmp_path):
    base = run(
        tmp_path, "a.json", [880] * 2, kinetoscope={"unprofiled_step_us": 900, "unprofiled_steps_us": [899, 901]}
    )
    new = run(tmp_path, "b.json", [980] * 2, kinetoscope={"unprofiled_step_us": 810, "unprofiled_steps_us": [809, 811]})
    summary = analyze.diff(base, new).summary
    assert (summary["basis"], summary["verdict"], summary["change"]) == ("unprofiled", "faster", pytest.approx(-0.1))


def test_cpu_only_traces_compare_by_cpu_time(tmp_path):
    paths = []
    for time in (100, 300):
        trace = TraceBuilder(device=None)
        trace.op("aten::mm", 0, time)
        paths.append(trace.write(tmp_path / f"{time}.json"))
    result = analyze.diff(*paths)
    assert by(result, "ops", "op", "delta_us") == {"aten::mm": 200}
    assert by(result, "waterfall", "activity", "delta_us") == {"gemm": 200}


@pytest.mark.parametrize(
    ("flags", "status"),
    [(["6%"], 0), (["4%"], 1), (["1%", "--fail-on", "kernels"], 0), (["1%", "--fail-on", "mfu"], 2), (["0.04"], 2)],
)
def test_gate(tmp_path, run_analyze, flags, status):
    paths = run(tmp_path, "a.json", [880]), run(tmp_path, "b.json", [930])
    assert run_analyze("diff", *paths, "--fail-above", *flags).returncode == status


def test_sums_do_not_depend_on_the_order_of_the_work(tmp_path):
    """In floats, 10.1 + 20.2 + 30.3 is not 30.3 + 20.2 + 10.1."""
    times = [10.1, 20.2, 30.3]
    result = analyze.diff(run(tmp_path, "a.json", times), run(tmp_path, "b.json", times[::-1]))
    assert result.table("modules").select("delta_us", "change").rows() == [(0, 0), (0, 0)]
    assert "-0.0" not in result.table("modules").write_csv()
