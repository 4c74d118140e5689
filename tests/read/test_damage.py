"""Broken files are repaired or refused, and never misread in silence."""

import gzip
import json
import pickle
import random

import pytest

import analyze
from analyze.read import limits
from analyze.read.reader import read_trace
from tests.builders import SAMPLES, TraceBuilder, by, codes


def three_kernels():
    trace = TraceBuilder(INFO="NOTE", distributedInfo={"rank": 1})
    for name, time in (("first", 1), ("NAME", 2), ("third", 4)):
        trace.run(f"op_{time}", name, gpu=time)
    trace.events[5]["args"]["extra"] = "VALUE"
    return json.dumps(trace.document(), indent=1).encode()


def load(tmp_path, content):
    (tmp_path / "trace.json").write_bytes(content)
    return analyze.load(tmp_path / "trace.json")


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (b'say "hi" twice', 'say "hi" twice'),
        (b'{"mode": "eval", "pid": 3}(8): build', '{"mode": "eval", "pid": 3}(8): build'),
        (b'ends in a quote"', 'ends in a quote"'),
        (b'a"}, {"b', 'a"}, {"b'),
        (rb"C:\code\x.py", r"C:\code\x.py"),
        (b"ends in a backslash\\", "ends in a backslash\\"),
        (b"line\nbreak\t\x01", "line\nbreak\t\x01"),
        (b"caf\xe9", "caf\ufffd"),
    ],
)
@pytest.mark.parametrize("chunk_bytes", [37, limits.CHUNK_BYTES])
def test_damaged_names_are_kept(tmp_path, written, read, chunk_bytes):
    (tmp_path / "trace.json").write_bytes(three_kernels().replace(b"NAME", written))
    trace = read_trace(tmp_path / "trace.json", chunk_bytes=chunk_bytes, jobs=1)
    assert trace.gpu.select(trace.name(), "dur").sort("dur").rows() == [("first", 1000), (read, 2000), ("third", 4000)]
    assert [notice.code for notice in trace.notices] == ["invalid_json"]


@pytest.mark.parametrize(
    ("sound", "broken"),
    [
        (b'"VALUE"', b"inf"),
        (b'"VALUE"', b"-nan"),
        (b'"VALUE"', b"NaN"),
        (b'"VALUE"', b"N/A"),
        (b'"VALUE"', b""),
        (b'"VALUE"', b"[1, 2,],"),
        (b'"VALUE"', b'"{"a": "b"}"'),
        (b'"VALUE"', b'"["a", "b"]"'),
        (b'"VALUE"', b'1, "bytes": [1]'),
        (b"}\n ]", b"},\n ]"),
        (b"},\n  {", b"},,\n  {"),
        (b"},\n  {", b"}\n  {"),
        (b"NOTE", b'a "quoted" note'),
    ],
)
def test_broken_syntax_loses_no_event(tmp_path, sound, broken):
    result = load(tmp_path, three_kernels().replace(sound, broken))
    assert by(result, "ops", "op", "self_gpu_us") == {"op_1": 1, "op_2": 2, "op_4": 4}
    assert (codes(result), result.summary["rank"]) == (["invalid_json"], 1)


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        (b",\n}", "invalid_json"),
        (b'\n"traceName": "x"}', "invalid_json"),
        (b",\n", "truncated"),
        (b', "traceNa', "truncated"),
        (b', "traceName"', "truncated"),
    ],
)
def test_damage_after_the_list_does_not_cost_its_last_event(tmp_path, ending, code):
    result = load(tmp_path, three_kernels().removesuffix(b"\n}") + ending)
    assert (result.summary["kernel_time_us"], codes(result)) == (7, [code])


@pytest.mark.parametrize("value", [b"", b"inf", b"[1,]", b'"a"b"', b"1,"])
def test_damage_just_before_the_list(tmp_path, value):
    result = load(tmp_path, three_kernels().replace(b'"traceEvents"', b'"lr":%s,"traceEvents"' % value))
    assert (result.summary["kernel_time_us"], result.summary["rank"], codes(result)) == (7, 1, ["invalid_json"])


def test_a_brace_in_a_name_after_the_list_is_no_early_end(tmp_path):
    assert not codes(load(tmp_path, three_kernels().removesuffix(b"\n}") + b',"traceName": "run{1.json"\n}'))


def test_an_event_beyond_repair_is_counted(tmp_path):
    result = load(tmp_path, three_kernels().replace(b'"name": "NAME"', b"[[{{ \x00"))
    assert result.summary["kernel_time_us"] == 5
    assert "1 event beyond repair" in result.warnings[0]["message"]


@pytest.mark.parametrize("packed", [False, True])
def test_a_file_cut_short_gives_what_is_there(tmp_path, packed):
    whole = gzip.compress(three_kernels(), compresslevel=0) if packed else three_kernels()
    result = load(tmp_path, whole[: whole.index(b"third")])
    assert result.summary["kernel_time_us"] == 3
    assert codes(result) == ["truncated", "missing_kernel"]


def test_a_wrong_checksum_is_reported(tmp_path):
    result = load(tmp_path, gzip.compress(three_kernels(), compresslevel=0).replace(b"third", b"thirt"))
    assert "damaged" in result.warnings[0]["message"]


def events(*fields):
    return json.dumps(
        {"traceEvents": [{"ph": "X", "pid": 1, "tid": 1, "ts": 5, "dur": 1} | f for f in fields]}
    ).encode()


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"", "empty"),
        (b" \n", "empty"),
        (gzip.compress(b""), "empty"),
        (b'{"traceEvents": []}', "no events"),
        (b'{"schemaVersion": 1, "devicePr', "ends before"),
        (b'{"traceEvents": [{"ph": "X", "na', "ends before"),
        (b'{"lr": 0.1}', "no traceEvents"),
        (b"[1, 2, 3]", "other than events"),
        (b"step,loss\n1,2\n", "not JSON"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        ("<!DOCTYPE html>".encode("utf-16"), "web page"),
        (b"\x18" + bytes(7) + b"\xa3\x7fK\x22\x1a\x0dbrain.Event:2", "TensorBoard"),
        (b"t".ljust(257, b"\0") + b"ustar", "tar archive"),
        (b"PK\x03\x04....", "zip"),
        (b"\x0a\x1c\x08\x01\x12\x04", "Perfetto"),
        (pickle.dumps({"segments": []}), "memory snapshot"),
        (b'{"schema": "1.1.1-chakra.0.0.4", "nodes": []}', "execution trace"),
        (b'{"Type": 79, "CudaEvent": {}}\n{"Type": 79}', "Nsight"),
        (events({"name": "fusion"}), "JAX"),
        (events({"name": "RunTask", "cat": "toplevel"}), "browser"),
        (events({"name": "aten::mm", "cat": "cpu_op"}, {"name": "job", "cat": "mtia_ccp_events"}), "MTIA"),
        (events({"name": "aten::mm", "cat": "cpu_op"}, {"name": "k", "cat": "cuda_profiler_range"}), "counters"),
        (events({"name": "mm", "pid": "CPU functions"}, {"name": "mm", "pid": "CUDA functions"}), "legacy"),
        (three_kernels() * 2, "several traces"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(tmp_path, content, says):
    with pytest.raises(analyze.AnalyzeError, match=rf"trace\.json: .*{says}"):
        load(tmp_path, content)


def test_limit_on_nesting(tmp_path):
    with pytest.raises(analyze.AnalyzeError, match="levels deep"):
        load(tmp_path, three_kernels().replace(b'"VALUE"', b"[" * 100_000 + b"]" * 100_000))


def test_limit_on_one_event(tmp_path):
    with pytest.raises(analyze.AnalyzeError, match="longer than 16 MiB"):
        load(tmp_path, three_kernels().replace(b"NAME", b"x" * (18 << 20)))


def test_limit_on_expansion(tmp_path):
    with pytest.raises(analyze.AnalyzeError, match="expands"):
        load(tmp_path, gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * (1 << 24)) * 64)


@pytest.mark.parametrize("seed", range(40))
def test_a_mutated_sample_gives_a_result_or_a_clean_error(tmp_path, seed):
    chance = random.Random(seed)
    content = bytearray(gzip.decompress((SAMPLES / "attention_eager.pt.trace.json.gz").read_bytes()))
    for _ in range(chance.choice([1, 5, 200])):
        at = chance.randrange(len(content))
        content[at : at + chance.choice([0, 1, 1, 40])] = chance.choice(
            [b"", b"9" * 20, *map(bytes, zip(b'"{}[],:-\\\0\xff'))]
        )
    if seed % 3 == 0:
        del content[chance.randrange(len(content)) :]
    try:
        result = load(tmp_path, content)
    except analyze.AnalyzeError as error:
        assert "trace.json" in str(error)
    else:
        assert result.table("launches").height == result.summary["gpu_events"]
        assert seed % 3 or "truncated" in codes(result)
