import os
import shutil
import subprocess

import pytest

import analyze
from tests.builders import SAMPLES
from tests.compare.holding import holding
from tests.compare.jobs import MadeJob, pipeline
from tests.render.made import hostile_trace, small_trace
from tests.serving.server import mixed_load


def program(setting, *names):
    found = os.environ.get(setting) or next(filter(None, map(shutil.which, names)), None)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            f"{names[0]} is not on PATH. Install it, or set {setting}."
        )
    return found


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return small_trace().load(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    return hostile_trace().load(tmp_path_factory.mktemp("hostile"), "$x^$ & 'y'.json")


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    return mixed_load(3).load(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def staged(tmp_path_factory):
    return analyze.ranks(pipeline([1000, 1600]).write(tmp_path_factory.mktemp("staged")))


@pytest.fixture(scope="session")
def held(tmp_path_factory):
    return holding().load(tmp_path_factory.mktemp("held"))


@pytest.fixture(scope="session")
def grown(held, tmp_path_factory):
    """A diff in which each layer's activations go from 200 MiB to 300."""
    return analyze.diff(held, holding(activations=300).load(tmp_path_factory.mktemp("grown")))


@pytest.fixture(scope="session")
def many_ranks(tmp_path_factory):
    """64 ranks, of which rank 37 is slow."""
    times = [1500 if rank == 37 else 1000 + rank for rank in range(64)]
    return analyze.ranks(MadeJob(64).data_parallel(times, times, times).write(tmp_path_factory.mktemp("many")))


@pytest.fixture(scope="session")
def samples():
    """A report of each kind."""
    trace = analyze.load(SAMPLES / "train.pt.trace.json.gz")
    return {
        "trace": trace,
        "whatif": trace.whatif(gpu={"class:attention": 0.5}),
        "diff": analyze.diff(SAMPLES / "unpadded.pt.trace.json.gz", SAMPLES / "padded.pt.trace.json.gz"),
        "history": analyze.history(SAMPLES / "history"),
        "scaling": analyze.scaling(SAMPLES / "scaling"),
        "ranks": analyze.ranks(SAMPLES / "ranks"),
    }


@pytest.fixture(scope="module")
def browser():
    path = program("CHROMIUM", "chromium", "chromium-browser", "google-chrome")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=path)
        yield launched
        launched.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page with the network off. The test fails on any error, dialog or request."""
    context, trouble = browser.new_context(offline=True), []
    context.set_default_timeout(20_000)

    def open_page(content, width=1280):
        path = tmp_path / f"page{len(context.pages)}.html"
        path.write_bytes(content)
        tab = context.new_page()
        tab.set_viewport_size({"width": width, "height": 800})
        tab.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
        tab.on("pageerror", trouble.append)
        tab.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        own = (path.as_uri(), "data:", "blob:")
        tab.on("request", lambda request: request.url.startswith(own) or trouble.append(request.url))
        tab.goto(path.as_uri())
        tab.locator("#tables").wait_for()
        return tab

    yield open_page
    context.close()
    assert trouble == []


@pytest.fixture(scope="session")
def libreoffice(tmp_path_factory):
    """Opens a file in Calc and saves it as a workbook."""
    path, profile = program("SOFFICE", "soffice", "libreoffice"), tmp_path_factory.mktemp("profile")

    def convert(source, *options):
        folder = source.parent / "converted"
        command = [path, f"-env:UserInstallation={profile.as_uri()}", "--headless", *options, "--convert-to", "xlsx"]
        subprocess.run([*command, "--outdir", folder, source], check=True, capture_output=True, timeout=180)
        return folder / f"{source.stem}.xlsx"

    return convert
