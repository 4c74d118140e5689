"""The manual's examples run, and print what it says that they print."""

import re
import shlex
from pathlib import Path
from typing import get_args

import pytest

from analyze.analysis.findings.finding import all_codes
from analyze.model.notices import CONSEQUENCES
from analyze.model.vocabulary import IDLE_CAUSES
from analyze.report.schema import Kind, schemas
from tests.builders import SAMPLES

ROOT = SAMPLES.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    fence = re.compile(rf"^```{language}\n(.*?)^```", re.S | re.M)
    return [(page.name, block) for page in PAGES for block in fence.findall(page.read_text(encoding="utf-8"))]


EXAMPLES = [
    pytest.param(command, shown, id=f"{page}: {command}")
    for page, block in blocks("console")
    for command, shown in re.findall(r"^\$ (analyze .*)\n((?:(?!\$ ).*\n)*)", block, re.M)
    if "sample_traces" in command
]


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "sample_traces").symlink_to(SAMPLES)
    return tmp_path


@pytest.mark.parametrize(("command", "shown"), EXAMPLES)
def test_example(run_analyze, checkout, command, shown):
    done = run_analyze(*shlex.split(command, comments=True)[1:], cwd=checkout)
    assert done.returncode == 0
    for excerpt in shown.split("…\n"):
        assert excerpt.strip("\n") in done.stdout


def test_the_readme_has_examples_and_its_make_targets_exist():
    assert any(example.id.startswith("README") for example in EXAMPLES)
    targets = set(re.findall(r"`make ([\w-]+)`", PAGES[0].read_text(encoding="utf-8")))
    assert {"demo", "test"} <= targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


def test_python_examples(checkout, monkeypatch):
    monkeypatch.chdir(checkout)
    examples = [block for _, block in blocks("python") if block.startswith("import analyze")]
    for example in examples:
        exec(example, {})
    assert (checkout / "report.html").exists()


def test_every_code_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    tables = (name for kind in get_args(Kind) for name in schemas(kind))
    names = (*CONSEQUENCES, *IDLE_CAUSES, *all_codes(), *tables)
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / Path(target)).exists(), f"{page.name}: {target}"
