import pytest

from analyze.model.header import JobSettings, Loader
from analyze.read.reader import read_trace
from tests.builders import AUTOGRAD, EPOCH, MAIN, TraceBuilder


def read(builder, folder):
    builder.write(folder / "trace.json")
    return read_trace(folder / "trace.json")


def spans(trace, table):
    rows = table.select(trace.name(), "thread", "start", "end").rows()
    return [(name, thread, start / 1000 - EPOCH, end / 1000 - EPOCH) for name, thread, start, end in rows]


def two_threads():
    builder = TraceBuilder()
    builder.op("aten::mm", 10, 5)
    builder.op("aten::add", 30, 5, AUTOGRAD)
    return builder


def test_lines_are_on_the_threads_of_their_ops(tmp_path):
    builder = two_threads()
    builder.event("user_line", "net/model.py:7 in backward", 29, 8, tid=902, line_thread=AUTOGRAD)
    builder.event("user_line", "train.py:18 in <module>", 5, 40, tid=MAIN)
    trace = read(builder, tmp_path)
    main, autograd = trace.ops["thread"]
    assert set(spans(trace, trace.lines)) == {
        ("train.py:18 in <module>", main, 5, 45),
        ("net/model.py:7 in backward", autograd, 29, 37),
    }
    assert (trace.frames.height, trace.ranges.height, len(trace.processes), trace.notices) == (0, 0, 2, [])


def test_a_trace_without_them(tmp_path):
    trace = read(two_threads(), tmp_path)
    assert trace.lines.is_empty()
    assert trace.header.settings == JobSettings()


def test_damaged_lines_never_overlap(tmp_path):
    builder = two_threads()
    for line, start, length in [(2, 20, 10), (1, 10, 15), (3, 40, -1), (4, 50, None), (5, 10**13, 1), (6, 60, 10**15)]:
        builder.event("user_line", f"a.py:{line} in f", start, length)
    trace = read(builder, tmp_path)
    assert spans(trace, trace.lines) == [("a.py:1 in f", 0, 10, 20), ("a.py:2 in f", 0, 20, 30)]
    assert "lines of code with an impossible start or duration, left out (4)" in trace.notices[0].message


@pytest.mark.parametrize("category", ["overhead", "python_function"])
def test_a_collection_is_overhead_whoever_recorded_it(tmp_path, category):
    builder = two_threads()
    builder.event(category, "Python GC", 16, 9)
    trace = read(builder, tmp_path)
    assert (spans(trace, trace.overhead), trace.frames.height) == ([("Python GC", 0, 16, 25)], 0)


def header_with(settings, folder):
    builder = two_threads()
    builder.header["kinetoscope"] = {"format": 1, "settings": settings}
    return read(builder, folder).header


def test_settings(tmp_path):
    stored = {"anomaly_mode": True, "matmul_tf32": False, "cudnn_tf32": None, "cpu_cores": 8, "frameworks": ["trainer"]}
    header = header_with(stored | {"loaders": [{"num_workers": 0, "pin_memory": True}]}, tmp_path)
    assert header.settings == JobSettings(**stored, loaders=[Loader(num_workers=0, pin_memory=True)])
    assert (header.notes["settings.anomaly_mode"], header.notes["settings.cpu_cores"]) == ("true", "8")
    assert "settings.cudnn_tf32" not in header.notes


@pytest.mark.parametrize("stored", [7, [1], {"anomaly_mode": "no", "cpu_cores": -1, "frameworks": [3], "loaders": [4]}])
def test_settings_of_the_wrong_type_are_unknown(tmp_path, stored):
    assert header_with(stored, tmp_path).settings == JobSettings()
