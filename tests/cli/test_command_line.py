import csv
import io
import json
import os
import re
import subprocess
import sys

import polars as pl
import pytest

from tests.builders import SAMPLES, TraceBuilder

TRAIN = SAMPLES / "train.pt.trace.json.gz"
HOSTILE = ["=1+2", "@SUM(A1)", "[bold]x[/bold]", "\x1b[2Jwiped", "a|b <i>c</i> *d* $e$ [f](g)", "ünï"]


@pytest.fixture
def trace(tmp_path):
    trace = TraceBuilder()
    for time, name in enumerate(HOSTILE, 1):
        trace.run(name, name, gpu=time + 0.5)
    return trace.write(tmp_path / "trace.json")


def imported(*args):
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "analyze", *args], capture_output=True, text=True)
    assert done.returncode == 0
    return set(re.findall(r"\| +(\w+)", done.stderr))


def test_what_is_imported(tmp_path):
    assert not {"torch", "polars", "numpy"} & imported("--help")
    assert {"torch", "matplotlib", "polars"} & imported(TRAIN) == {"polars"}
    assert {"torch", "matplotlib"} & imported(TRAIN, "-o", f"{tmp_path}/") == {"matplotlib"}


def test_json_has_the_four_keys_and_no_per_event_table(run_analyze):
    done = run_analyze(TRAIN, "--format", "json")
    report = json.loads(done.stdout)
    assert (list(report), report["schema"], done.stderr) == (["schema", "summary", "warnings", "tables"], 1, "")
    assert "ops" in report["tables"] and "launches" not in report["tables"]


def test_standard_input(run_analyze, trace):
    done = run_analyze("-", "--format", "json", input=trace.read_text())
    assert json.loads(done.stdout)["summary"]["kernels"] == 6


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--table", "modlues"], "Did you mean 'modules'"),
        (["--table", "ops", "--sort", "self_gpu"], "Did you mean 'self_gpu_us'"),
        (["--steps", "x"], "3-5"),
        (["--layer-pattern", "layer"], "needs a group"),
        (["--peak-tflops", "0"], "above 0"),
        (["-o", "report.pdf"], "unknown kind"),
        (["-o", "report.json", "--format", "csv"], "disagrees"),
        ([], "missing.json: No such file"),
    ],
)
def test_usage_is_checked_before_reading(run_analyze, tmp_path, flags, says):
    done = run_analyze("missing.json", *flags, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert says in done.stderr


def test_the_input_is_never_overwritten(run_analyze, trace):
    before = trace.read_bytes()
    os.link(trace, trace.with_name("alias.json"))
    for source, target in ((trace, trace.with_name("alias.json")), (trace.parent, trace)):
        assert "is an input" in run_analyze(source, "-o", target).stderr
    assert trace.read_bytes() == before


def test_strict(run_analyze, tmp_path):
    trace = TraceBuilder()
    trace.op("aten::add", 0, 5)
    path = trace.write(tmp_path / "cpu.json")
    statuses = [run_analyze(*args).returncode for args in ([path], [path, "--strict"], [TRAIN, "--strict"])]
    assert statuses == [0, 1, 0]


def test_csv_keeps_text_as_text(run_analyze, trace):
    done = run_analyze(trace, "--table", "launches", "--format", "csv", "--decimal-comma")
    rows = list(csv.DictReader(io.StringIO(done.stdout), delimiter=";"))
    assert [row["name"] for row in rows] == ["'=1+2", "'@SUM(A1)", *HOSTILE[2:]]
    assert rows[0]["dur_us"] == "1,5"


def test_files_take_their_format_from_the_suffix(run_analyze, trace, tmp_path):
    for suffix in ("csv", "tsv", "parquet"):
        run_analyze(trace, "--table", "ops", "--sort", "self_gpu_us", "-o", tmp_path / f"ops.{suffix}")
    assert (tmp_path / "ops.csv").read_bytes().startswith(b"\xef\xbb\xbfop,calls")
    assert (tmp_path / "ops.tsv").read_bytes().startswith(b"\xef\xbb\xbfop\tcalls")
    assert pl.read_parquet(tmp_path / "ops.parquet")["op"].to_list() == HOSTILE[::-1]


def test_terminal_and_markdown_keep_text_as_text(run_analyze, trace):
    text = run_analyze(trace).stdout
    assert "[bold]x[/bold]" in text and r"\x1b[2Jwiped" in text and "\x1b" not in text
    assert r"a&#124;b &lt;i&gt;c&lt;/i&gt; \*d\* \$e\$ \[f\](g)" in run_analyze(trace, "--format", "md").stdout


def test_a_trimmed_table_says_what_it_left_out(run_analyze, trace):
    assert "2 of 6 rows, 50.0% of gpu_us" in run_analyze(trace, "--table", "kernels", "--top", "2").stdout  # 12 of 24


def test_kernels_with_one_short_name_are_told_apart(run_analyze, tmp_path):
    variants = TraceBuilder()
    for dtype in ("float", "c10::Half"):
        variants.run("aten::mul", f"void scale<{dtype}>(int)")
    shown = run_analyze(variants.write(tmp_path / "variants.json"), "--table", "kernels").stdout
    assert "scale [fp32]" in shown and "scale [fp16]" in shown


def test_an_experiment_log_has_a_row_per_trace(run_analyze, trace):
    rows = list(csv.DictReader(io.StringIO(run_analyze(trace, TRAIN, "--table", "summary", "--format", "csv").stdout)))
    assert [(row["trace"], row["steps"]) for row in rows] == [("trace.json", "1"), (TRAIN.name, "3")]


def test_sql(run_analyze, trace):
    done = run_analyze("sql", trace, "SELECT SUM(dur_us) AS total FROM launches", "--format", "json")
    assert json.loads(done.stdout) == [{"total": 24}]
    assert "Did you mean 'launches'" in run_analyze("sql", trace, "SELECT * FROM launchs").stderr


def test_tables_and_version(run_analyze):
    assert "self_gpu_us" in run_analyze("tables", "ops").stdout
    assert re.fullmatch(r"analyze, version \d+\.\d+\.\d+\n", run_analyze("--version").stdout)


def test_a_console_that_lacks_our_characters(run_analyze):
    done = run_analyze("diff", TRAIN, TRAIN, env={"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, "")


def test_a_pipe_closed_early():
    command = [sys.executable, "-m", "analyze", TRAIN, "--table", "launches", "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_narrow_terminal_without_colour():
    import pty

    ours, theirs = pty.openpty()
    env = os.environ | {"COLUMNS": "44", "NO_COLOR": "1", "TERM": "xterm"}
    with subprocess.Popen([sys.executable, "-m", "analyze", TRAIN], stdout=theirs, env=env):
        os.close(theirs)
        shown = b""
        while b"report.html" not in shown:
            shown += os.read(ours, 1 << 16)
    os.close(ours)
    assert not re.search(rb"\x1b\[(\d;)?3\dm", shown)
    assert max(map(len, re.sub(r"\x1b\[[\d;]*m", "", shown.decode()).splitlines())) <= 44
