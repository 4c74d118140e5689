"""`analyze merge`, read back as a viewer would."""

import gzip
import json
from collections import Counter
from decimal import Decimal

import pytest

import analyze
from tests.builders import EPOCH, SAMPLES, TraceBuilder
from tests.compare.jobs import MadeJob, mesh


@pytest.fixture
def merge(run_analyze, tmp_path_factory):
    """The merged file's path, its events by phase, and what the command said."""

    def merged(source, *flags):
        path = tmp_path_factory.mktemp("merged") / "job.json.gz"
        done = run_analyze("merge", source, "-o", path, "--jobs", "1", *flags)
        assert done.returncode == 0, done.stderr
        return path, json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)["traceEvents"], done.stderr

    return merged


def process_names(events):
    return {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}


def having(events, **fields):
    return [event for event in events if fields.items() <= event.items()]


def test_ranks_come_onto_one_clock_through_ranks_that_are_left_out(tmp_path, merge):
    job = mesh(slow_rank=2, delay=700, clocks={1: 3_000, 2: -250, 3: 40_000_000}).write(tmp_path)
    _, events, _ = merge(job, "--ranks", "0,3", "--steps", "1")
    names = process_names(events)
    steps = [(names[step["pid"]], step["name"], step["ts"]) for step in events if step["name"].startswith("Profiler")]
    assert steps == [(f"rank {rank} (100)", "ProfilerStep#1", EPOCH + 2400) for rank in (0, 3)]
    ends = [
        (names[kernel["pid"]], kernel["ts"] + kernel["dur"] - EPOCH) for kernel in having(events, name="ncclDevKernel")
    ]
    assert ends == [("rank 0 (0)", 3500), ("rank 0 (0)", 4800), ("rank 3 (0)", 4200), ("rank 3 (0)", 4800)]
    labels = [
        [kernel["args"][key] for key in ("step", "phase", "module", "layer")] for kernel in having(events, name="sgemm")
    ]
    assert labels == [[1, "forward", "layers.0", 0], [1, "forward", "layers.1", 1]] * 2


def test_each_files_own_base_time_counts_to_the_nanosecond(tmp_path, merge):
    job = MadeJob(2, clocks={1: -5}).data_parallel([1000, 1000])
    for trace, base in zip(job.traces, (1_760_000_000_000_000_000, 1_760_000_000_000_005_001), strict=True):
        trace.header["baseTimeNanoseconds"] = base
    path, events, _ = merge(job.write(tmp_path))
    offsets = [entry["clock_offset_ns"] for entry in json.loads(gzip.decompress(path.read_bytes()))["mergedFrom"]]
    assert offsets == [0, 1]
    assert [kernel["ts"] for kernel in having(events, name="ncclDevKernel")] == [EPOCH + 1000] * 2


def test_a_recorded_job_loses_no_event_and_no_arrow_joins_two_ranks(merge):
    path, events, _ = merge(SAMPLES / "ranks")
    recorded = [json.loads(gzip.decompress(file.read_bytes()))["traceEvents"] for file in (SAMPLES / "ranks").iterdir()]

    def counted(listed):
        return Counter((event["ph"], event.get("cat"), event["name"]) for event in listed if event["ph"] != "M")

    assert counted(events) == sum(map(counted, recorded), Counter())
    rank_of = {pid: name.partition(" (")[0] for pid, name in process_names(events).items()}
    arrows = {(event["cat"], event["id"], rank_of[event["pid"]]) for event in events if event["ph"] in "sf"}
    assert len(arrows) == len({arrow[:2] for arrow in arrows}) > 0
    parts = [analyze.load(file).summary["gpu_busy_us"] for file in (SAMPLES / "ranks").iterdir()]
    assert analyze.load(path).summary["gpu_busy_us"] == pytest.approx(sum(parts))


@pytest.mark.parametrize("name", ["train", "generate_stacks", "attention_cuda_graphs"])
def test_a_step_that_is_cut_out_has_the_figures_that_it_had(merge, name):
    source = SAMPLES / f"{name}.pt.trace.json.gz"
    step = analyze.load(source).table("steps")["step"].drop_nulls()[-1]
    path, events, _ = merge(source, "--steps", step)
    whole, cut = analyze.load(source, steps=str(step)), analyze.load(path)
    keys = ("steps", "gpu_events", "kernel_time_us", "model_flops", "device")
    assert [cut.summary[key] for key in keys] == [whole.summary[key] for key in keys]
    labels = whole.table("launches").filter(kind="kernel").select("correlation", "module", "phase", "layer")
    written = (tuple(map(kernel["args"].get, labels.columns)) for kernel in having(events, cat="kernel"))
    assert Counter(written) == Counter(labels.rows())


def test_kernels_go_with_their_launch_and_spans_around_steps_are_cut_short(tmp_path, merge):
    trace = TraceBuilder()
    trace.range("epoch", 0, 4000)
    for step in range(4):
        trace.step(step, 1000 * step, 1000)
        trace.kernel(f"late{step}", 1000 * step + 1500, 100, launch=1000 * step + 10)
        for phase, time in (("B", 20), ("E", 30)):
            trace.event("cpu_op", "aten::add", 1000 * step + time, None)["ph"] = phase
    _, events, _ = merge(trace.write(tmp_path / "trace.json"), "--steps", "0,2-3")
    assert [kernel["name"] for kernel in having(events, cat="kernel")] == ["late0", "late2", "late3"]
    pieces = [(span["ts"] - EPOCH, span["dur"], span["args"]) for span in having(events, name="epoch")]
    assert pieces == [(0, 1000, {"cut_short": True}), (2000, 2000, {"cut_short": True})]
    assert [event["ph"] for event in having(events, name="aten::add")] == ["B", "E"] * 3


def test_a_damaged_trace_comes_out_sound(tmp_path, merge):
    trace = TraceBuilder()
    trace.run("say QUOTEhiQUOTE")
    trace.run("aten::mm")
    text = trace.write(tmp_path / "trace.json").read_bytes().replace(b"QUOTE", b'"').replace(b"mm", b"m\xff")
    (tmp_path / "trace.json").write_bytes(text[:-40])
    _, events, said = merge(tmp_path / "trace.json")
    assert [op["name"] for op in having(events, cat="cpu_op")] == ['say "hi"', "aten::m\ufffd"]
    assert "[truncated]" in said and "[invalid_json]" in said


def test_what_cannot_be_aligned_or_lacks_the_steps_is_said(tmp_path, merge):
    MadeJob(2).data_parallel([1000, 1000], [1000, 1000]).write(tmp_path)
    frontend = TraceBuilder(device=None)
    frontend.op("aten::empty", 0, 900)
    frontend.write(tmp_path / "frontend.json")
    _, events, said = merge(tmp_path)
    assert "frontend.json (100)" in process_names(events).values()
    assert "[unaligned_clock] No collective of frontend.json" in said
    assert "[missing_steps] None of those steps is in frontend.json" in merge(tmp_path, "--steps", "1")[2]


def test_a_merged_trace_in_the_folder_is_no_rank(tmp_path, run_analyze):
    mesh().write(tmp_path)
    for _ in range(2):
        assert run_analyze("merge", tmp_path, "-o", tmp_path / "job.json", "-j", "1").returncode == 0
    assert len(json.loads((tmp_path / "job.json").read_text())["mergedFrom"]) == 4
    assert analyze.ranks(tmp_path).summary["traces"] == 4


@pytest.mark.parametrize(
    ("source", "flags", "words"),
    [
        (".", ["--ranks", "7"], "--ranks 7 asks for some that it lacks. It has 0, 1, 2, 3"),
        (".", ["--ranks", "first"], "not a list of ranks"),
        (".", ["--steps", "9"], "--steps 9 asks for some that it lacks. It has 0, 1, 2"),
        (".", ["-o", "job.html"], "End -o in .json.gz or .json"),
        (".", ["-o", "rank1.json"], "it is an input"),
        ("rank0.json", ["--steps", "9"], "rank0.json: --steps asks for step 9"),
        ("rank0.json", ["--ranks", "0"], "Pass the folder"),
        ("absent.json", [], "absent.json: No such file"),
        ("-", [], "Save it to a file"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(tmp_path, run_analyze, source, flags, words):
    before = {path: path.read_bytes() for path in mesh().write(tmp_path).iterdir()}
    done = run_analyze("merge", source, "-o", "job.json.gz", "-j", "1", *flags, cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert words in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
