"""`history`: the order and names of runs, their shifts, and the gate on the last one."""

import json

import pytest
from pytest import approx

import analyze
from analyze.render.charts import charts
from tests.builders import TraceBuilder, by, codes
from tests.compare.holding import MIB, holding
from tests.compare.test_comment import host_bound
from tests.compare.test_gate import job, server
from tests.compare.test_stored import EXPERTS, stored

QUIET = [1000, 1004, 996, 1000]
NOISY = [1000, 1080, 950, 1060, 930, 1040, 970, 1000]


def nights(folder, runs):
    """A folder for each run. A number is a job with steps of that time."""
    for number, run in enumerate(runs, 1):
        (folder / f"night{number}").mkdir()
        (run if isinstance(run, TraceBuilder) else job([run] * 3)).write(folder / f"night{number}" / "trace.json")
    return [folder / f"night{number}" for number in range(1, len(runs) + 1)]


def dated(time_us, day, **facts):
    return job([time_us] * 3, recorded_at=f"2026-03-{day:02}T02:00:00+00:00", commit=f"{day:x}" * 40, **facts)


def column(result, name):
    return result.table("runs")[name].to_list()


def test_a_shift_is_marked_once_and_explained(tmp_path):
    result = analyze.history(nights(tmp_path, [*QUIET, 1560, 1564, 1556]))
    assert column(result, "change") == [None] * 4 + ["slower", None, None]
    assert column(result, "level_us") == [1000] * 4 + [1560] * 3
    assert column(result, "trace")[4] == "night5/trace.json"
    assert result.summary["verdict"] == (
        "Slower since night5: the step went from 1.00 ms to 1.56 ms (+56.0%), most of all through gemm (+560 µs)."
    )
    assert result.table("shifts").select("base", "new", "level_change").rows() == [
        ("night4/trace.json", "night5/trace.json", approx(0.56))
    ]


def test_the_verdict_has_the_latest_shift_and_counts_the_others(tmp_path):
    result = analyze.history(nights(tmp_path, [*QUIET, 1500, 1500, 1500, 1200]))
    assert column(result, "change")[4:] == ["slower", None, None, "faster"]
    assert result.summary["verdict"].startswith("Faster since night8")
    assert result.summary["verdict"].endswith("so far. With 1 earlier shift, the change since the first run is +20.0%.")


@pytest.mark.parametrize(("step_us", "is_in_doubt"), [(1150, True), (1600, False)])
def test_a_small_shift_with_the_same_gpu_work_may_be_the_machine_s(tmp_path, step_us, is_in_doubt):
    runs = [host_bound(time, time) for time in (1000, 1000, 1000, step_us, step_us)]
    assert ("host may be the cause" in analyze.history(nights(tmp_path, runs)).summary["verdict"]) == is_in_doubt


def test_one_slow_night_is_no_shift(tmp_path):
    result = analyze.history(nights(tmp_path, [1000, 1000, 1500, 1000, 1000]))
    assert (column(result, "change"), column(result, "is_outlier")) == ([None] * 5, [False, False, True, False, False])
    assert result.summary["verdict"].startswith("Steady: the level of the step is 1.00 ms")


def test_wild_runs_are_not_called_steady(tmp_path):
    assert analyze.history(nights(tmp_path, NOISY)).summary["verdict"].startswith("No shift stands out of much noise")


def test_reports_give_the_history_of_their_traces_with_the_finding_that_came(tmp_path):
    traces = [EXPERTS[0]] * 3 + [EXPERTS[1]] * 2
    reports = [stored(tmp_path, trace, f"{place}.json") for place, trace in enumerate(traces)]
    for result in map(analyze.history, (traces, reports)):
        assert column(result, "change") == [None, None, None, "slower", None]
        assert len(set(column(result, "run"))) == 5
        assert "New finding: Experts run one at a time" in result.summary["verdict"]


def test_a_shift_of_the_peak_is_explained(tmp_path):
    result = analyze.history(
        nights(tmp_path, [holding(), holding(), holding(activations=300), holding(activations=300)])
    )
    assert column(result, "peak_change") == [None, None, "higher", None]
    assert result.table("shifts").select("base_bytes", "new_bytes").rows() == [(510 * MIB, 710 * MIB)]
    assert result.summary["verdict"].endswith(
        "Higher since night3: peak memory went from 510 MiB to 710 MiB (+39.2%), most of all through activations "
        "(+200 MiB; all in layers.N.mlp)."
    )


def test_all_runs_are_timed_in_one_way(tmp_path):
    timed = [job([2000] * 3, timed=[1000] * 3) for _ in range(3)]
    paths = nights(tmp_path, [*timed, 2000])
    assert column(analyze.history(paths[:3]), "judged_us") == [1000] * 3
    assert column(analyze.history(paths), "judged_us") == [2000] * 4


def test_a_larger_batch_is_judged_per_token(tmp_path):
    runs = [job([time] * 3, tokens_per_step=time // 10) for time in (1000, 1000, 2000, 2000)]
    result = analyze.history(nights(tmp_path, runs))
    assert (result.summary["judged"], column(result, "judged_us")) == ("step_per_token_us", [10] * 4)


def test_servers_go_by_like_iterations_and_an_odd_load_is_not_judged(tmp_path):
    runs = [server([8] * 3), server([8] * 6), server([8] * 9), server([8] * 6, pause_us=300), server([2] * 3)]
    result = analyze.history(nights(tmp_path, runs))
    assert column(result, "judged_us") == [290, 290, 290, 390, None]
    assert "through host gap" in result.summary["verdict"] and "same load" in column(result, "not_judged_reason")[4]


def test_another_gpu_is_named_beside_its_shift(tmp_path):
    other = job([1500] * 3)
    other.header["deviceProperties"] = [other.header["deviceProperties"][0] | {"name": "NVIDIA L4"}]
    assert "the new trace ran on NVIDIA L4" in analyze.history(nights(tmp_path, [*QUIET, other])).summary["verdict"]


def test_dates_order_the_runs_and_commits_bound_a_shift(tmp_path):
    paths = nights(tmp_path, [dated(1500, 12, is_dirty=True), dated(1000, 10), 1000, dated(1000, 11)])
    result = analyze.history(paths)
    assert column(result, "run") == ["night3", "night2", "night4", "night1"]
    assert "Slower since night1 (2026-03-12, bbbbbbb..ccccccc-dirty)" in result.summary["verdict"]
    assert column(analyze.history(paths, by="label"), "run") == ["night1", "night2", "night3", "night4"]


def test_a_shell_s_order_of_numbers_is_mended_and_any_other_kept(tmp_path):
    paths = nights(tmp_path, [1000] * 10)
    assert column(analyze.history(sorted(paths)), "run")[-2:] == ["night9", "night10"]
    assert column(analyze.history([paths[2], paths[0], paths[1]]), "run") == ["night3", "night1", "night2"]


def test_labels_name_the_runs_if_they_differ(tmp_path):
    assert column(analyze.history(nights(tmp_path, [job(label="v1"), job(label="v2")])), "run") == ["v1", "v2"]


def test_a_run_s_other_files_do_not_count(tmp_path):
    paths = nights(tmp_path, [job(rank=0), job(rank=0)])
    job([3000] * 3, rank=1).write(paths[0] / "rank1.json")
    analyze.load(paths[1]).save(paths[1] / "report.json")
    (paths[1] / "config.json").write_text('{"layers": 2}')
    analyze.history(paths).save(tmp_path / "history.json")
    result = analyze.history(tmp_path)
    assert column(result, "step_us") == [1000, 1000] and "2 files" in result._report.notes[0]


@pytest.mark.parametrize("content", [None, "", '{"traceEvents": [{"ph": "X", "na'])
def test_a_bad_night_is_listed_and_hides_no_other(tmp_path, content):
    paths = nights(tmp_path, [1000, 1000, 1000, 1500, 1500])
    (paths[1] / "trace.json").unlink() if content is None else (paths[1] / "trace.json").write_text(content)
    result = analyze.history(paths)
    assert column(result, "step_us") == [1000, None, 1000, 1500, 1500] and column(result, "change")[3] == "slower"
    assert "run_not_judged" in codes(result) and "night2" in column(result, "not_judged_reason")[1]
    assert str(tmp_path) not in str(result.warnings)


def test_nothing_to_read_is_an_error(tmp_path):
    for given, said in (([], "no list of paths"), (tmp_path, "holds no"), (tmp_path / "gone", "no such file")):
        with pytest.raises(analyze.AnalyzeError, match=said):
            analyze.history(given)


def test_the_charts_go_by_date_and_mark_the_shift(tmp_path):
    runs = [
        dated(time, day, tokens_per_step=100, peak_allocated_bytes=MIB)
        for day, time in enumerate([1000, 1000, 2000], 1)
    ]
    paths = nights(tmp_path, runs)
    drawn = charts(analyze.history(paths)._report)
    assert list(drawn) == ["step_history", "mfu_history", "throughput_history", "peak_history"]
    assert drawn["step_history"].x.names == ["2026-03-01", "2026-03-02", "2026-03-03"]
    rates = {curve.name: (curve.x, curve.y) for curve in drawn["throughput_history"].curves}
    assert rates == {"run": ([1, 2, 3], [100_000, 100_000, 50_000]), "slower from here": ([3], [50_000])}
    assert charts(analyze.history(paths, by="label")._report)["step_history"].x.names == ["night1", "night2", "night3"]


@pytest.mark.parametrize("output", ["out.html", "out.xlsx", "out.md", "out/"])
def test_every_output(tmp_path, output):
    result = analyze.history(nights(tmp_path, [*QUIET, 1500, job(label="<script>|=1")]))
    result.save(f"{tmp_path}/{output}")
    written = tmp_path / output
    assert (written / "step_history.png").exists() if written.is_dir() else written.stat().st_size


@pytest.mark.parametrize(
    ("runs", "status", "said"),
    [
        ([*QUIET, 1070], 1, "7.0% worse than the level of 4 earlier runs"),
        ([*NOISY, 1070], 0, "7.0% worse than the level of 8 earlier runs"),  # a diff would fail it
        ([*NOISY, 1560], 1, "56.0% worse"),
        ([*QUIET, 1020], 0, "2.0% worse"),
        ([*QUIET, 700], 0, "30.0% better"),
        ([*QUIET, 1500, 1500], 1, "50.0% worse"),  # a regression is not the usual level on its second night
        ([*QUIET, 1500, 1500, 1500, 1500], 0, "That level is itself 50.0% worse than the one before night5"),
        ([1500, 1500, 1500, *QUIET, 1200], 1, "20.0% worse"),
        ([1000, 1040], 1, "noise between runs is unknown"),
        ([1000, 1400, 700, 1300, 800, 1200, 750, 1000, 1400], 2, "the same job each time"),
        ([1000], 2, "No run before night1"),
        ([*QUIET, job(stopped_by="ValueError")], 2, "stopped by ValueError"),
    ],
)
def test_the_gate(tmp_path, run_analyze, runs, status, said):
    done = run_analyze("history", *nights(tmp_path, runs), "--fail-above", "3%", "--format", "json")
    summary = json.loads(done.stdout)["summary"]
    assert (done.returncode, summary["gate"]) == (status, ["passed", "failed", "cannot judge"][status])
    assert said in summary["gate_message"]


def test_the_gate_does_not_pass_over_a_run_whose_date_is_lost(tmp_path, run_analyze):
    paths = nights(tmp_path, [1000, dated(1000, 11), dated(1000, 10)])
    (paths[0] / "trace.json").write_text("")
    done = run_analyze("history", *paths, "--fail-above", "3%")
    assert done.returncode == 2 and "cannot judge. night1/trace.json: it is empty" in done.stderr


@pytest.mark.parametrize(
    ("figure", "status", "said"),
    [("peak_allocated_bytes", 1, "through activations"), ("exposed_comm_us", 0, ""), ("decode_us", 2, "is unknown")],
)
def test_the_gate_on_another_figure(tmp_path, run_analyze, figure, status, said):
    paths = nights(tmp_path, [holding(), holding(), holding(), holding(activations=300)])
    done = run_analyze("history", *paths, "--fail-above", "3%", "--fail-on", figure)
    assert done.returncode == status and said in done.stderr


def test_a_kept_report_is_not_overwritten(tmp_path, run_analyze):
    reports = [stored(tmp_path, job(), name) for name in ("a.json", "b.json")]
    done = run_analyze("history", tmp_path, "-o", reports[1])
    assert done.returncode == 2 and "it is an input" in done.stderr


def test_several_traces_as_a_table(tmp_path, run_analyze):
    (folder := tmp_path / "nightly").mkdir()
    paths = [folder / f"nightly_build_of_2026-03-{day}_on_the_main_branch_with_defaults.json" for day in (11, 12)]
    for path, time in zip(paths, (1000, 1500), strict=True):
        job([time] * 3).write(path)
    result = analyze.load(paths)
    assert result.summary["step_us"] == [1000, 1500] and result.plots == []
    assert by(result, "ops", "trace", "self_gpu_us") == {paths[0].name: 2940, paths[1].name: 4440}
    assert result.sql("SELECT MAX(step_us) AS most FROM summary").item() == 1500
    result.save(tmp_path / "all.csv")
    assert len((tmp_path / "all.csv").read_text().splitlines()) == 3
    with pytest.raises(analyze.AnalyzeError, match="not the result for one trace"):
        analyze.diff(result, paths[0])

    done = run_analyze(*paths)
    assert len(done.stdout.splitlines()) < 10 and "analyze history" in done.stderr
    whole = run_analyze(*paths, "--table", "summary").stdout
    assert whole.count("-11") == whole.count("-12") == whole.count("\nTrace") > 1
