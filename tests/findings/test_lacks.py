"""A trace that lacks what a verdict rests on says so first, and gets no bound and no plan."""

import json

import pytest

import analyze
from analyze.render.charts.breakdown import step_time
from tests.builders import A100, TraceBuilder, codes

MM = {"dims": [[4096, 4096], [4096, 4096]]}
UNKNOWN = ("bound", "mfu", "gpu_idle_us", "gpu_idle_share", "estimated_step_us", "tokens_per_s")


def job(steps=3, **facts):
    """Steps of 10 ms, in which ten products of 990 µs keep the GPU busy."""
    trace = TraceBuilder(kinetoscope={"format": 1, "tokens_per_step": 1000, **facts})
    for step in range(steps):
        trace.now = step * 10_000
        trace.step(step, trace.now, 10_000)
        for _ in range(10):
            trace.run("aten::mm", "gemm", gpu=990, host=20, **MM)
    return trace


def without(trace, *categories, since=0):
    first = trace.events[0]["ts"] + since
    trace.events = [event for event in trace.events if event["cat"] not in categories or event["ts"] < first]
    return trace


def cut(trace, folder, kernels):
    """As the profiler orders a file, and cut inside the kernel after that many."""
    trace.events.sort(key=lambda event: event["cat"] in ("kernel", "cuda_runtime"))
    path = folder / "cut.json"
    path.write_text('"kernel"'.join(json.dumps(trace.document()).split('"kernel"')[: kernels + 1]))
    return path


def assert_no_verdict(result, lead):
    summary = result.summary
    assert summary["verdict"].startswith(lead)
    of_memory = ["out_of_memory"] if lead == "Out of memory" else []
    assert (
        summary["missing"].startswith("The job ran out of memory")
        if of_memory
        else summary["missing"] == summary["verdict"]
    )
    assert result.table("findings")["code"].to_list() == of_memory
    assert {key: summary[key] for key in UNKNOWN} == dict.fromkeys(UNKNOWN)
    assert all(result.table(name).is_empty() for name in ("plan", "critical_path", "idle", "budget"))
    assert not result.table("steps")["mfu"].count()


def test_the_whole_job_lacks_nothing(tmp_path):
    summary = job().load(tmp_path).summary
    assert [summary[key] for key in ("bound", "missing", "stopped_by", "tokens_per_s")] == ["compute", None, None, 1e5]


@pytest.mark.parametrize(
    ("kernels", "where"), [(0, "before any GPU event"), (14, "and may lack"), (29, "and may lack")]
)
def test_a_file_that_is_cut_short(tmp_path, kernels, where):
    result = analyze.load(cut(job(), tmp_path, kernels))
    assert_no_verdict(result, f"The file is cut short {where}")
    assert [result.summary[key] for key in ("kernels", "gemm_flops", "gemm_share")] == [kernels, None, None]


def test_the_plot_of_a_cut_files_steps_does_not_take_busy_time_for_the_step(tmp_path):
    chart = step_time(analyze.load(cut(job(), tmp_path, 14))._report)
    assert [series.name for series in chart.series] == ["wall"]


def test_a_file_that_lacks_only_what_follows_its_events_is_judged(tmp_path):
    (path := tmp_path / "cut.json").write_text(json.dumps(job().document())[:-1] + ', "traceNa')
    result = analyze.load(path)
    assert (result.summary["bound"], codes(result)) == ("compute", ["truncated"])


def test_merging_does_not_hide_that_a_file_was_cut(tmp_path, run_analyze):
    run_analyze("merge", cut(job(), tmp_path, 14), "-o", tmp_path / "merged.json")
    assert_no_verdict(analyze.load(tmp_path / "merged.json"), "The file is cut short")


@pytest.mark.parametrize("sign", ["launches", "memory", "op"])
def test_a_gpu_job_whose_gpu_work_was_not_recorded(tmp_path, sign):
    trace = without(job(), "kernel", *([] if sign == "launches" else ["cuda_runtime"]))
    trace.header["deviceProperties"] = []
    if sign == "memory":
        trace.memory(5, 512, 512, address=1)
    if sign == "op":
        trace.op("aten::cudnn_convolution", 500, 20)
    assert_no_verdict(trace.load(tmp_path), "The job's GPU work was not recorded")


def test_ops_that_could_have_run_on_the_machines_gpu(tmp_path):
    result = without(job(), "kernel", "cuda_runtime").load(tmp_path)
    assert_no_verdict(result, "The machine has a GPU")
    assert not result.table("ops")["tflops"].count()


@pytest.mark.parametrize("sign", ["no GPU", "capture", "the CPU's own op", "time"])
def test_a_cpu_job_gets_its_verdict(tmp_path, sign):
    trace = TraceBuilder(None if sign == "no GPU" else A100)
    trace.step(0, 0, 10_000)
    trace.op("aten::mm", 10, 9000 if sign == "time" else 20, **MM)
    if sign == "capture":
        trace.header["kinetoscope"] = {"format": 1, "device": "cpu"}
    if sign == "the CPU's own op":
        trace.op("aten::resolve_conj", 11, 1)
    summary = trace.load(tmp_path).summary
    assert (summary["bound"], summary["missing"]) == ("host", None)


@pytest.mark.parametrize("lost", [["kernel"], ["kernel", "cuda_runtime"]])
def test_gpu_work_that_ends_before_the_steps_do(tmp_path, lost):
    trace = without(job(), *lost, since=20_000)
    assert_no_verdict(trace.load(tmp_path), "The GPU work of 33.3% of the launches was not recorded")
    assert trace.load(tmp_path, steps="0-1").summary["bound"] == "compute"


def test_gpu_tracing_that_began_late(tmp_path):
    trace = job()
    kernels = [event for event in trace.events if event["cat"] == "kernel"]
    lost = {event["args"]["correlation"] for event in kernels[:6]}
    trace.events = [event for event in trace.events if event["args"].get("correlation") not in lost]
    assert_no_verdict(trace.load(tmp_path), "The GPU work of 20.0% of the launches was not recorded")


@pytest.mark.parametrize("launches", [[9, 1, 1, 1], [1, 0, 0, 1]], ids=["tuning", "experts with no token"])
@pytest.mark.parametrize("odd_step", [0, 1])
def test_a_step_in_which_the_same_ops_launch_more_or_less_lost_nothing(tmp_path, launches, odd_step):
    trace = TraceBuilder()
    for step in range(2):
        trace.step(step, step * 1000, 1000)
        for index, count in enumerate(launches if step == odd_step else [1, 1, 1, 1]):
            start = step * 1000 + index * 200
            trace.op("aten::mm", start + 1, 190, **MM)
            for launch in range(start + 5, start + 5 + 20 * count, 20):
                trace.kernel("gemm", launch + 5, 10, launch=launch)
    assert trace.load(tmp_path).summary["missing"] is None


def test_one_lost_kernel_in_thirty_is_only_a_warning(tmp_path):
    result = without(job(), "kernel", since=28_500).load(tmp_path)
    assert (result.summary["bound"], codes(result)) == ("compute", ["missing_kernel"])


def died(steps, **facts):
    trace = job(steps, **facts)
    trace.now = steps * 10_000
    with trace.inside("unfinished step"):
        for optimizer in ("Adam", "SGD"):
            trace.run("aten::mm", "gemm", gpu=990, host=20, **MM)
            with trace.inside(f"Optimizer.step#{optimizer}.step"):
                trace.run("aten::add_")
    return trace


@pytest.mark.parametrize(
    ("facts", "lead"),
    [
        ({"stopped_by": "KeyboardInterrupt"}, "The job was stopped by KeyboardInterrupt"),
        ({"stopped_by": "OutOfMemoryError"}, "Out of memory"),
        ({"allocator": {"ooms": 1}}, "Out of memory"),
        ({}, "No step was finished"),
    ],
)
def test_a_run_that_died_before_one_whole_step(tmp_path, facts, lead):
    result = died(0, **facts).load(tmp_path)
    assert_no_verdict(result, lead)
    assert (result.summary["steps"], result.summary["step_us"], result.summary["kernels"]) == (0, None, 4)
    assert codes(result) == ["partial_step"]
    assert "schedule" not in result.warnings[0]["message"]


def failing(steps, at):
    """From the plain profiler. An allocation fails at that time; a step's launches are over after 300 µs."""
    trace = job(steps)
    del trace.header["kinetoscope"]
    trace.event("cpu_instant_event", "[OutOfMemory]", at, None, Bytes=1 << 32)
    trace.events[-1]["ph"] = "i"
    return trace


@pytest.mark.parametrize("is_marked", [True, False])
def test_the_only_step_of_a_plain_trace_ran_out_of_memory(tmp_path, is_marked):
    trace = without(failing(1, at=900), *([] if is_marked else ["user_annotation"]))
    result = trace.load(tmp_path)
    assert_no_verdict(result, "Out of memory")
    assert (result.summary["steps"], result.summary["stopped_by"]) == (0, "OutOfMemoryError")


@pytest.mark.parametrize(("at", "stopped_by", "steps"), [(20_900, "OutOfMemoryError", 2), (20_050, None, 3)])
def test_a_failed_allocation_ends_a_job_that_launches_no_more(tmp_path, at, stopped_by, steps):
    summary = failing(3, at).load(tmp_path).summary
    assert [summary[key] for key in ("stopped_by", "steps", "bound")] == [stopped_by, steps, "compute"]


def test_the_whole_steps_of_a_run_that_died_are_judged(tmp_path):
    summary = died(2, stopped_by="SIGTERM").load(tmp_path).summary
    assert summary["verdict"].startswith("The job was stopped by SIGTERM")
    assert [summary[key] for key in ("stopped_by", "missing", "bound", "steps")] == ["SIGTERM", None, "compute", 2]
    assert summary["step_us"] == pytest.approx(10_000, abs=5)


def test_a_loop_that_ran_out_did_not_die(tmp_path):
    result = died(2, stopped_by=None, allocator={"ooms": 1}).load(tmp_path)  # it recovered from that
    assert result.summary["verdict"].startswith("Compute-bound")
    assert codes(result) == []


@pytest.mark.parametrize(
    ("has_events", "stated", "peaks"),
    [(True, (None, None), (1536, 4096)), (False, (700, 900), (700, 900)), (False, (None, None), (None, None))],
)
def test_the_peak_is_from_memory_events_or_else_the_header(tmp_path, has_events, stated, peaks):
    trace = died(1, peak_allocated_bytes=stated[0], peak_reserved_bytes=stated[1], stopped_by="OutOfMemoryError")
    if has_events:
        trace.memory(5, 512, 1024, address=1)
        trace.memory(10_005, 512, 1536, address=2)  # in the step that failed
    summary = trace.load(tmp_path).summary
    assert (summary["peak_allocated_bytes"], summary["peak_reserved_bytes"]) == peaks


def test_the_peak_of_a_cut_file_is_unknown(tmp_path):
    trace = job()
    trace.memory(5, 512, 1024, address=1)
    assert analyze.load(cut(trace, tmp_path, 0)).summary["peak_allocated_bytes"] is None


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cut", "died"])
def test_no_format_gives_a_plan_or_an_all_clear(tmp_path, run_analyze, kind):
    trace = job() if kind == "cut" else died(0)
    trace.memory(5, 512, 1024, address=1)
    path = cut(trace, tmp_path, 14) if kind == "cut" else trace.write(tmp_path / "trace.json")
    texts = [run_analyze(path).stdout]
    for name in ("report.md", "report.html", "report.xlsx", "folder"):
        assert run_analyze(path, "-o", tmp_path / name).returncode == 0
    texts += [(tmp_path / name).read_text(encoding="utf-8") for name in ("report.md", "report.html")]
    for text in texts:
        assert "no verdict" in " ".join(text.split())
        assert "No change was found" not in text


@pytest.mark.slow
def test_whatif_predicts_nothing(tmp_path, run_analyze):
    path = cut(job(), tmp_path, 14)
    report = json.loads(run_analyze("whatif", path, "--gpu", "all=0.5", "--format", "json").stdout)
    assert report["summary"]["verdict"].startswith("The file is cut short")
    assert (report["summary"]["predicted_step_us"], report["tables"]["plan"]) == (None, [])
    for name in ("report.md", "report.html", "report.xlsx", "folder"):
        assert run_analyze("whatif", path, "--gpu", "all=0.5", "-o", tmp_path / name).returncode == 0
