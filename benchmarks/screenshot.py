"""Make the README's picture of the HTML page again: `python benchmarks/screenshot.py`. Needs Chromium."""

import os
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import sync_playwright

import analyze

ROOT = Path(__file__).resolve().parent.parent
TRACE = ROOT / "sample_traces" / "slow_step.pt.trace.json.gz"
PICTURE = ROOT / "docs" / "images" / "report.png"
WIDTH = 1366


def main() -> None:
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not chromium:
        sys.exit("chromium is not on PATH. Install it, or set CHROMIUM.")
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        page = Path(folder) / "report.html"
        analyze.load(TRACE).save(page)
        browser = playwright.chromium.launch(executable_path=chromium)
        tab = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=1.5)
        tab.goto(page.as_uri())
        tab.locator("#tables").wait_for()
        bottom = tab.locator(".plot").first.evaluate("(plot) => plot.getBoundingClientRect().bottom")
        tab.screenshot(path=PICTURE, full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom + 9})
    print(f"{PICTURE.relative_to(ROOT)}: {PICTURE.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
