"""A JSON report stands in for its trace in a comparison."""

import gzip
import json

import pytest
from pytest import approx

import analyze
from tests.builders import SAMPLES, TraceBuilder, by
from tests.compare.holding import holding
from tests.compare.test_gate import job, server, without

EXPERTS = [SAMPLES / f"moe_{name}.pt.trace.json.gz" for name in ("grouped", "loop")]
# What the first release wrote for a job of two steps of 1,000 µs, cut to the keys and tables that comparisons read.
FIRST_RELEASE = {
    "schema": 1,
    "summary": {"trace": "old.json", "steps": 2, "window_us": 2000, "step_us": 1000, "devices": 1}
    | {"device": "NVIDIA A100-SXM4-40GB", "gpu_time_us": 1960, "tokens_per_step": 50, "verdict": "Compute-bound."}
    | {"profiler_options": "ops, shapes"},
    "warnings": [],
    "tables": {
        "steps": [{"step": n, "wall_us": 1000, "gpu_us": 980, "gpu_busy_us": 980, "gpu_idle_us": 20} for n in (0, 1)],
        "classes": [{"class": "gemm", "launches": 2, "gpu_us": 1960, "wall_us": 1960}],
        "findings": [{"code": "sync", "title": "Syncs", "evidence": "At /home/ada/proj/train.py(8): main."}],
        "budget": [{"part": "idle: host", "group": "idle", "per_step_us": 20}],
    },
}


def stored(folder, trace, name):
    result = trace.load(folder, "scratch.trace.json") if isinstance(trace, TraceBuilder) else analyze.load(trace)
    result.save(folder / name)
    (folder / "scratch.trace.json").unlink(missing_ok=True)
    return folder / name


def stored_pair(folder, base, new):
    return analyze.diff(stored(folder, base, "base.json"), stored(folder, new, "new.json"))


@pytest.mark.parametrize("kept", [(True, True), (True, False), (False, True)])
def test_a_report_gives_what_its_trace_does(tmp_path, kept):
    sides = [stored(tmp_path, path, f"{place}.json") if kept[place] else path for place, path in enumerate(EXPERTS)]
    of_reports, of_traces = analyze.diff(*sides), analyze.diff(*EXPERTS)
    assert of_reports._report.verdict == of_traces._report.verdict
    figures = [diff.table("figures").drop_nulls("new_value") for diff in (of_reports, of_traces)]
    assert figures[0]["new_value"].to_list() == approx(figures[1]["new_value"].to_list(), rel=1e-5)
    for name in ("waterfall", "modules", "categories", "classes", "parts", "phases", "layers", "ops", "kernels"):
        one, other = (
            diff.table(name).drop("noise_us", "within_noise", strict=False) for diff in (of_reports, of_traces)
        )
        key = "name" if name == "kernels" else "layer" if name == "layers" else one.columns[0]
        for row, wanted in zip(one.sort(key).rows(), other.sort(key).rows(), strict=True):
            assert row == approx(wanted, abs=0.1)
    assert of_reports.table("matches").is_empty() and "A stored report has no events" in str(of_reports._report.notes)


def test_the_mean_of_the_timed_steps_and_how_they_were_timed_are_kept(tmp_path):
    uneven = stored_pair(tmp_path, job(timed=[1000] * 3), job(timed=[1000, 1000, 2500]))
    assert (uneven.summary["basis"], uneven.summary["change"]) == ("unprofiled", approx(0.5))
    unlike = stored_pair(tmp_path, job(timed=[1000] * 3), job(timed=[1500] * 3, unprofiled_after_profiler=True))
    assert (unlike.summary["basis"], unlike.summary["change"]) == ("traced", 0)


def test_a_peak_is_explained(tmp_path):
    verdict = stored_pair(tmp_path, holding(), holding(activations=300))._report.verdict
    assert "most of all through activations (+200 MiB; all in layers.N.mlp)" in verdict


def test_a_job_with_no_gpu(tmp_path):
    sides = [without(job(steps), "kernel", "cuda_runtime") for steps in ([1000] * 3, [1500] * 3)]
    for side in sides:
        side.header["deviceProperties"] = []
    diff = stored_pair(tmp_path, *sides)
    assert (diff.summary["change"], by(diff, "ops", "op", "new_us")) == (approx(0.5), {"aten::mm": 10})


def test_work_outside_the_steps_is_blamed_on_nothing(tmp_path):
    new = job([1200] * 3)
    new.run("aten::add", "add_kernel", gpu=900)
    diff = stored_pair(tmp_path, job(), new)
    changes = by(diff, "waterfall", "activity", "delta_us")
    assert (changes["GPU work"], sum(changes.values())) == (200, 200)
    assert diff.table("ops").is_empty() and "new.json hold work outside its steps" in diff._report.notes[0]


def test_a_stray_gpu_adds_no_idle_time(tmp_path):
    new = job([100_000] * 3)
    new.kernel("probe", 50, 1, launch=40, device=1)
    diff = stored_pair(tmp_path, job([100_000] * 3), new)
    assert by(diff, "figures", "figure", "new_value")["gpu_idle_us"] is None and diff.summary["new_gpu_us"] is None
    assert set(diff.table("waterfall")["delta_us"]) == {0}


def test_servers_compare_by_like_iterations_and_by_parts_only_with_one_mix(tmp_path):
    slower = server([8] * 6, pause_us=300)
    alike = stored_pair(tmp_path, server([8] * 3), slower)
    assert alike.summary["change"] == approx(100 / 290)
    assert by(alike, "iteration_parts", "part", "delta_us")["host gap"] == 100
    assert by(alike, "iteration_parts", "part", "new_us")["attention"] == 40
    assert stored_pair(tmp_path, server([8, 4] * 3), slower).table("iteration_parts").is_empty()


def test_a_report_of_the_first_release(tmp_path):
    (tmp_path / "old.json").write_text(json.dumps(FIRST_RELEASE))
    diff = analyze.diff(tmp_path / "old.json", job([1500] * 3, tokens_per_step=50).write(tmp_path / "new.json"))
    assert (diff.summary["change"], by(diff, "figures", "figure", "base_value")["tokens_per_s"]) == (0.5, 50_000)
    assert by(diff, "waterfall", "activity", "base_us")["idle: host"] == 20
    assert by(diff, "findings", "code", "evidence")["sync"].endswith("train.py(8): main.")
    assert "ada" not in str(diff.table("findings").rows())
    assert "through gemm (+500 µs)" in diff._report.verdict and "different releases" in str(diff._report.notes)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: text.encode("utf-16"),  # PowerShell's >
        lambda text: text.encode("utf-8-sig"),
        lambda text: json.dumps(json.loads(text), indent=2, sort_keys=True).replace("\n", "\r\n").encode(),
        lambda text: json.dumps(dict(reversed(json.loads(text).items()))).encode(),
    ],
)
def test_a_report_as_people_save_it(tmp_path, save):
    base, new = stored(tmp_path, job(), "base.json"), stored(tmp_path, job([1500] * 3), "new.json")
    new.write_bytes(save(new.read_text(encoding="utf-8")))
    assert analyze.diff(base, new).summary["change"] == 0.5
    assert analyze.history(tmp_path).table("runs")["step_us"].to_list() == [1000, 1500]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"schema":1', '"schema":2', "schema 2. Upgrade"),
        ('"window_us"', '"other_us"', "report of another command"),
        ('"step_us":1000.0', '"step_us":"fast"', "step_us is not a number"),
        ('"step_us":1000.0', '"step_us":-1', "not one that a trace gives"),
        ('"wall_us":1000.0', '"wall_us":"long"', "edited"),
        ("]}}\n", "", "cut short or edited"),
    ],
)
def test_a_bad_report_is_named_with_its_cause(tmp_path, old, new, said):
    good, bad = stored(tmp_path, job(), "good.json"), tmp_path / "bad.json"
    bad.write_text(good.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    with pytest.raises(analyze.AnalyzeError, match=rf"bad\.json: .*{said}"):
        analyze.diff(good, bad)
