"""The manual's examples run, and print what it says that they print."""

import re
import shlex
from typing import get_args

import pytest

from analyze.analysis.findings.finding import all_codes
from analyze.model.notices import CONSEQUENCES
from analyze.model.vocabulary import IDLE_CAUSES
from analyze.report.schema import Kind, schemas
from tests.builders import SAMPLES

ROOT = SAMPLES.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(language):
    fence = re.compile(rf"^```{language}\n(.*?)^```", re.S | re.M)
    return [(page.name, block) for page in PAGES for block in fence.findall(page.read_text(encoding="utf-8"))]


# A command, what it prints, and its exit status if `echo $?` shows one.
EXAMPLE = re.compile(r"^\$ (analyze .*)\n((?:(?!\$ ).*\n)*)(?:\$ echo \$\?\n(\d+)\n)?", re.M)
EXAMPLES = [
    pytest.param(command, shown, int(status or 0), id=f"{page}: {command}")
    for page, block in blocks("console")
    for command, shown, status in EXAMPLE.findall(block)
    if "sample_traces" in command
]


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "sample_traces").symlink_to(SAMPLES)
    return tmp_path


def arguments(command, folder):
    """The words after `analyze`, with globs of samples expanded as a shell would."""
    for word in shlex.split(command, comments=True)[1:]:
        matches = sorted(folder.glob(word)) if word.startswith("sample_traces") and set(word) & set("*?[") else []
        yield from [path.relative_to(folder) for path in matches] or [word]


@pytest.mark.parametrize(("command", "shown", "status"), EXAMPLES)
def test_example(run_analyze, checkout, command, shown, status):
    done = run_analyze(*arguments(command, checkout), cwd=checkout)
    assert done.returncode == status, done.stderr
    for excerpt in shown.split("…\n"):
        assert excerpt.strip("\n") in done.stdout + done.stderr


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


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", SAMPLES / "README.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []
