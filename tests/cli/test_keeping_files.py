"""Output replaces no trace, and a file that it does replace keeps its permissions."""

import bz2
import gzip
import json
import lzma
import os
import stat
import sys

import pytest
import zstandard

import analyze
from analyze.run.destination import destination
from tests.builders import TraceBuilder

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs modes and links")


def small():
    trace = TraceBuilder()
    trace.run("ph", "traceEvents")  # a report that names these is still no trace
    return trace


TEXT = json.dumps(small().document()).encode()
TRACES = {
    "plain": TEXT,
    "gzip": gzip.compress(TEXT),
    "xz": lzma.compress(TEXT),
    "bzip2": bz2.compress(TEXT),
    "zstd": zstandard.compress(TEXT),
    "utf-16": TEXT.decode().encode("utf-16"),
    "a bare list": json.dumps(small().events).encode(),
    "cut in its header": TEXT[:30],
    "cut while compressed": gzip.compress(TEXT)[:14],
    "a long header": b'{"kinetoscope": {"graph_captures": {"0": "' + b"A" * (2 << 20) + b'"}},' + TEXT[1:],
}


@pytest.mark.parametrize("kind", TRACES)
@pytest.mark.parametrize("name", ["other.json", "other.md"])
def test_a_trace_is_known_by_its_content(tmp_path, kind, name):
    (tmp_path / name).write_bytes(TRACES[kind])
    with pytest.raises(analyze.AnalyzeError, match=f"{name}: it holds a trace"):
        small().load(tmp_path).save(tmp_path / name)
    assert (tmp_path / name).read_bytes() == TRACES[kind]


@pytest.mark.parametrize(
    "command",
    [
        "t.json",
        "whatif t.json",
        "diff t.json t.json",
        "scaling t.json t.json --sizes 1,2",
        "ranks job",
        "sql t.json SELECT(1)",
        "merge t.json",
        "flame t.json --format folded",
    ],
)
def test_no_command_replaces_a_capture_beside_the_trace(tmp_path, run_analyze, command):
    paths = [tmp_path / name for name in ("t.json", "job/t.json", "capture_traces/graph.json")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(TEXT)
    done = run_analyze(*command.split(), "-o", paths[-1], cwd=tmp_path)
    assert (done.returncode, "it holds a trace" in done.stderr, paths[-1].read_bytes()) == (2, True, TEXT)


@posix
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_link_to_a_trace_in_an_output_folder_stops_all_writing(tmp_path, link):
    (tmp_path / "other.json").write_bytes(TEXT)
    (tmp_path / "out").mkdir()
    link(tmp_path / "other.json", tmp_path / "out" / "ops.csv")
    with pytest.raises(analyze.AnalyzeError, match=r"ops\.csv: it holds a trace"):
        small().load(tmp_path).save(tmp_path / "out")
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == {"ops.csv": TEXT}


def test_a_merged_trace_gives_way_only_to_the_same_again(tmp_path, run_analyze):
    source, merged = small().write(tmp_path / "t.json"), tmp_path / "merged.json.gz"
    assert [run_analyze("merge", source, "-o", merged).returncode for _ in range(2)] == [0, 0]
    before, later = merged.read_bytes(), small()
    later.run("aten::mm")
    assert (run_analyze("merge", later.write(source), "-o", merged).returncode, merged.read_bytes()) == (2, before)


def test_a_trace_that_arrives_during_the_work_is_kept(tmp_path):
    to = destination(tmp_path / "late.json", None, [])
    to.path.write_bytes(TEXT)
    with pytest.raises(analyze.AnalyzeError, match="it holds a trace"):
        to.write([(to.path, b"{}")])
    assert to.path.read_bytes() == TEXT


@pytest.mark.parametrize("suffix", ["json", "html", "md", "txt", "csv", "xlsx", "parquet"])
def test_an_earlier_report_is_replaced(tmp_path, suffix):
    path = tmp_path / f"report.{suffix}"
    small().load(tmp_path, "first.json").save(path)
    before = path.read_bytes()
    small().load(tmp_path, "second.json").save(path)
    assert path.read_bytes() != before


@posix
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_and_a_link_its_target(tmp_path, mode):
    path, link = tmp_path / "report.json", tmp_path / "latest.json"
    path.write_text("old")
    path.chmod(mode)
    os.utime(path, (0, 0))
    link.symlink_to(path)
    small().load(tmp_path).save(link)
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode)) == (True, mode)
    assert json.loads(path.read_text())["schema"] == 1 and path.stat().st_mtime > 0


@posix
def test_a_new_file_follows_the_umask(tmp_path):
    (tmp_path / "plain").touch()
    small().load(tmp_path).save(tmp_path / "report.json")
    assert (tmp_path / "report.json").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="only root can give a file away")
def test_a_replaced_file_keeps_its_owner(tmp_path):
    path = tmp_path / "report.json"
    path.write_text("old")
    os.chown(path, 1234, 5678)
    small().load(tmp_path).save(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)
