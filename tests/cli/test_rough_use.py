"""Signals, closed streams, terminals, typed numbers and SQL that is no question."""

import os
import pstats
import signal
import subprocess
import sys
import time

import pytest

import analyze
from analyze.model.typed import typed_list, typed_number
from tests.builders import SAMPLES, TraceBuilder

COMMAND = [sys.executable, "-m", "analyze"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and terminals")


def one_kernel(name="kernel"):
    trace = TraceBuilder()
    trace.run("aten::add", name, gpu=5)
    return trace


@pytest.fixture
def trace(tmp_path):
    return one_kernel().write(tmp_path / "trace.json")


@pytest.mark.parametrize(
    ("typed", "number"),
    [
        *(("7B", 7e9), ("7 b", 7e9), ("1.1B", 1_100_000_000), ("350M", 35e7), ("4k", 4000), ("1.5T", 15e11)),
        *(("7,000,000,000", 7e9), ("7_000", 7000), ("4,096", 4096), ("1,234.5", 1234.5), ("1,000,000k", 1e9)),
        *(("7e9", 7e9), ("1E+3", 1000), (".5", 0.5), (" 12 ", 12)),
    ],
)
def test_numbers_as_people_type_them(typed, number):
    assert typed_number("--params", typed) == number


@pytest.mark.parametrize(
    ("typed", "says"),
    [
        ("1,5B", "ambiguous. Write 1.5B or 15B"),
        ("1,300B", "ambiguous. Write 1.300B or 1300B"),
        ("0,125", "ambiguous"),
        ("989,5", "ambiguous"),
        *((text, "not a number") for text in ("7,00,000", "1.000.000", "1.000,5", "7BB", "", ".", "nan", "seven")),
    ],
)
def test_numbers_that_are_unclear(typed, says):
    with pytest.raises(analyze.AnalyzeError, match=f"--params is .*{says}"):
        typed_number("--params", typed)


def test_commas_part_a_list():
    assert typed_list("--sizes", "128,512, 4k") == [128, 512, 4000]
    with pytest.raises(analyze.AnalyzeError, match="ambiguous"):
        typed_list("--sizes", "1,024,2,048")


def test_typed_numbers_reach_the_report(run_analyze, trace):
    done = run_analyze(trace, "--params", "7B", "--tokens-per-step", "4,096", "--format", "json")
    assert '"parameters":7000000000' in done.stdout and '"tokens_per_step":4096' in done.stdout
    assert analyze.load(trace, params="350M", tokens_per_step="1k").summary["parameters"] == 350_000_000
    assert analyze.scaling([trace, trace], sizes=["1k", 2000]).table("sizes")["size"].to_list() == [1000, 2000]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM read_csv('FILE')",
        "SELECT * FROM \"READ_CSV\" /* */ ('FILE')",
        "SELECT * FROM read_json('FILE.absent')",
        "SELECT * FROM 'FILE'",
        "SELECT secret FROM 'FILE'",
        "SELECT COUNT(*) /* it's */ FROM ops, 'FILE'",
        "SELECT * FROM ops WHERE op IN (SELECT secret FROM 'FILE')",
    ],
)
def test_sql_reads_no_file(tmp_path, query):
    (tmp_path / "own.csv").write_text("secret\n1\n")
    with pytest.raises(analyze.AnalyzeError, match=r"it reads a file|sql parser error"):
        one_kernel().load(tmp_path).sql(query.replace("FILE", str(tmp_path / "own.csv")))


@pytest.mark.parametrize("query", ["drop table ops", "-- why\nDELETE FROM ops", "create table t as select 1", ""])
def test_sql_changes_nothing(run_analyze, trace, query):
    done = run_analyze("sql", trace, "--", query)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "can only be read" in done.stderr


def test_sql_that_only_looks_like_a_file_is_answered(tmp_path):
    result = one_kernel("model.csv").load(tmp_path)
    assert result.sql("/* a */ (SELECT dur_us AS read_us FROM launches WHERE name = 'model.csv')").item() == 5
    assert result.sql("SELECT read_bytes -- of weights\nFROM iteration_parts").is_empty()


@posix
@pytest.mark.parametrize("form", ["csv", "tsv"])
def test_a_terminal_gets_no_escape_and_a_pipe_the_exact_name(run_analyze, tmp_path, form):
    arguments = [one_kernel("k\x1b[2J\x9b\r").write(tmp_path / "trace.json"), "--table", "kernels", "--format", form]
    screen, keyboard = os.openpty()
    subprocess.run([*COMMAND, *arguments], stdout=keyboard, check=True)
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(keyboard)
    assert r"k\x1b[2J\x9b\r" in shown and "\x1b" not in shown and shown.count("\n") == 2
    assert "k\x1b[2J" in run_analyze(*arguments).stdout


@posix
def test_closed_streams(trace, tmp_path):
    def run(closed, *flags):
        return subprocess.run([*COMMAND, trace, *flags], preexec_fn=lambda: os.close(closed), capture_output=True)

    done = run(1)
    assert done.returncode == 2 and done.stderr.endswith(b"standard output: it is closed. Leave it open, or use -o.\n")
    assert run(1, "-o", tmp_path / "a.md").returncode == 0 and (tmp_path / "a.md").read_text().startswith("## trace")
    assert run(2).stdout.startswith(b"trace.json")


@posix
def test_sigterm_leaves_no_partial_file(tmp_path):
    folder = tmp_path / "out"
    child = subprocess.Popen([*COMMAND, SAMPLES / "train.pt.trace.json.gz", "-o", f"{folder}/"])
    while child.poll() is None and not (folder.exists() and any(folder.iterdir())):
        time.sleep(0.01)
    child.terminate()
    assert (child.wait(60), list(tmp_path.iterdir())) == (128 + signal.SIGTERM, [])


def test_the_exit_waits_for_threads_and_for_libraries_to_clean_up():
    script = """
import atexit, threading
import analyze.cli

@analyze.cli.command_line.command()
def late():
    atexit.register(print, "cleaned", end="")
    threading.Timer(0.3, print, ["stored"]).start()
    return 1

analyze.cli.main()
"""
    done = subprocess.run([sys.executable, "-c", script, "late"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (1, "stored\ncleaned", "")


def test_the_command_can_be_profiled(trace, tmp_path):
    subprocess.run([sys.executable, "-m", "cProfile", "-o", tmp_path / "stats", "-m", "analyze", trace], check=True)
    assert "trace_report" in pstats.Stats(str(tmp_path / "stats")).get_stats_profile().func_profiles


def test_workers_do_not_run_a_script_again(tmp_path):
    call = f"analyze.ranks({str(SAMPLES / 'ranks')!r}, jobs=2)"
    (tmp_path / "script.py").write_text(f"import analyze\nprint(len({call}.table('ranks')))\n")
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{len(list((SAMPLES / 'ranks').glob('*.json.gz')))}\n", "")
