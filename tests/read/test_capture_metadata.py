import pytest

from tests.builders import TraceBuilder, by, codes

FORMAT_1 = {
    "format": 1,
    "parameters": 1000,
    "tokens_per_step": 50,
    "size": 128,
    "peak_allocated_bytes": 300,
    "peak_reserved_bytes": 400,
    "unprofiled_step_us": 5,
    "user": {"run": "a", "lr": 0.5},
}


def recorded(tmp_path, facts):
    trace = TraceBuilder(kinetoscope=facts, host_name="secret-host", traceName="/home/secret-user/t.json")
    trace.run("aten::mm", dims=[[1000, 1000], [1000, 78]])
    return trace.load(tmp_path)


def test_format_1(tmp_path):
    result = recorded(tmp_path, FORMAT_1)
    expected = {"profiler_overhead": 1, "tokens_per_s": 1e7, "size": 128, "peak_reserved_bytes": 400}
    expected |= {"mfu": 0.05, "mfu_unprofiled": 0.1}  # 156 MFLOP take 0.5 us at 312 TFLOP/s
    assert {key: result.summary[key] for key in expected} == pytest.approx(expected)
    assert by(result, "facts", "fact", "text") == {"user.run": "a", "user.lr": "0.5"}


def test_a_newer_format_still_opens(tmp_path):
    result = recorded(tmp_path, FORMAT_1 | {"format": 2, "size": {"new": "form"}})
    assert (codes(result), result.summary["size"], result.summary["parameters"]) == (["newer_format"], None, 1000)


def test_host_and_user_names_stay_out(tmp_path):
    recorded(tmp_path, FORMAT_1).save(tmp_path / "report.json")
    assert "secret" not in (tmp_path / "report.json").read_text()
