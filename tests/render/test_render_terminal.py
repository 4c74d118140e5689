"""The report on a screen."""

import os
import re
import subprocess
import sys

import pytest

from tests.builders import SAMPLES, TraceBuilder
from tests.render.made import as_text, report_of

TRAIN = SAMPLES / "train.pt.trace.json.gz"
VERDICT = "Compute-bound: large matrix work"


def on_screen(*arguments, lines=60):
    screen, keyboard = os.openpty()
    settings = os.environ | {"COLUMNS": "120", "LINES": str(lines), "TERM": "xterm"}
    shown = b""
    with subprocess.Popen([sys.executable, "-m", "analyze", *arguments], stdout=keyboard, env=settings):
        os.close(keyboard)
        with os.fdopen(screen, "rb", buffering=0) as output:
            try:
                while block := output.read(1 << 16):
                    shown += block
            except OSError:  # how Linux says that the other end is closed
                pass
    return re.sub(r"\x1b\[[\d;]*m", "", shown.decode()).splitlines()


@pytest.mark.skipif(os.name != "posix", reason="needs a terminal")
def test_a_screen_gets_the_brief_report_and_the_verdict_stays_in_view(run_analyze):
    brief = on_screen(TRAIN)
    assert len(brief) < 60 and brief[1].startswith(VERDICT)
    assert {"Plan:", "Kernels,", "More:"} <= {line.split()[0] for line in brief if line.strip()}
    assert on_screen(TRAIN, lines=24)[-1].startswith(VERDICT)
    for full in ("\n".join(on_screen(TRAIN, "--all")), run_analyze(TRAIN).stdout):
        assert "Why the GPU was idle" in full and "MFU uses" in full


def test_a_wide_table_fits_an_ordinary_screen(samples):
    assert max(map(len, as_text(report_of(samples["trace"]), "text", "categories").splitlines())) <= 120


def test_a_table_keeps_its_name_column_when_no_row_has_a_name(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::add")
    assert "| Category |" in as_text(report_of(trace.load(tmp_path)), "md", "categories")


@pytest.mark.parametrize("form", ["text", "md", "html"])
def test_a_name_of_a_megabyte_is_shortened(tmp_path, form):
    trace, name = TraceBuilder(), f"head{'x' * 1_000_000}tail"
    trace.run(name, kernel=name)
    result = trace.load(tmp_path)
    assert len(as_text(report_of(result), form, "ops")) < 200_000
    assert result.table("ops")["op"][0] == name
