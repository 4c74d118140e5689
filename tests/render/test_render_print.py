"""What reaches an A4 PDF."""

import re
import subprocess

import pytest

from analyze.render.html import page
from tests.render.conftest import program
from tests.render.made import alone, opened, report_of, table_of

MARGINS = dict.fromkeys(("left", "right", "top", "bottom"), "1cm")


@pytest.fixture
def printed(tmp_path):
    reader = program("PDFTOTEXT", "pdftotext")

    def text_of(tab):
        tab.pdf(path=tmp_path / "page.pdf", format="A4", margin=MARGINS)
        return subprocess.check_output([reader, "-layout", tmp_path / "page.pdf", "-"], encoding="utf-8")

    return text_of


def test_the_last_rank_is_on_every_chart_and_in_the_table(visit, printed, many_ranks):
    tab = visit(page(report_of(many_ranks)), width=1600)
    opened(tab, "ranks")
    text = printed(tab)
    assert len(re.findall(r"\b37 .* 63$", text, re.MULTILINE)) == 4  # two charts of columns, two heat maps
    assert "rank63.json" in text and "Transfer" in text  # the last row, and one of the last columns
    assert tab.locator(".printed").count() == 0  # the page is as it was


def test_the_largest_size_is_on_every_chart(visit, printed, samples):
    largest = f"{samples['scaling'].table('sizes')['size'][-1]:,.0f}"
    text = printed(visit(page(report_of(samples["scaling"])), width=1600))
    plots = text[text.index("Plots") : text.index("Tables")]
    assert len(re.findall(rf"\d +{largest}$", plots, re.MULTILINE)) == len(samples["scaling"].plots)


def test_every_cell_of_a_long_wide_table_is_printed(visit, printed, small):
    numbers = {f"column_{column}": [100_000 + 1000 * column + row for row in range(250)] for column in range(30)}
    table = table_of("wide", op=[f"op{row}" for row in range(250)], **numbers, text=["word " * 100 + "end"] * 250)
    tab = visit(page(alone(report_of(small), table)))
    text = printed(tab)
    assert set(re.findall(r"1\d\d,\d\d\d", text)) == {f"{value:,}" for cells in numbers.values() for value in cells}
    assert len(re.findall(r"\bend\b", text)) == 250
    assert text.count("op249") == text.count("Columns, part") > 1  # each part names its rows

    tab.get_by_role("searchbox").fill("op24")
    text = printed(tab)
    assert "11 rows of 250 match “op24”" in text and "op23" not in text


def test_each_part_of_a_table_repeats_all_of_a_rows_name(visit, printed, small):
    numbers = {f"column_{column}": [100_000, 200_000, 300_000] for column in range(30)}
    table = table_of("wide", group=["class"] * 3, name=["gemm", "gemm", "norm"], size=[512, 768, 512], **numbers)
    text = printed(visit(page(alone(report_of(small), table))))
    assert len(re.findall(r"gemm +768", text)) == text.count("Columns, part") > 1


def test_the_plan_fits_the_paper(visit, samples):
    """If it did not, the browser would shrink every page."""
    tab = visit(page(report_of(samples["trace"])), width=718)  # A4 with margins of 1 cm
    tab.emulate_media(media="print")
    assert tab.evaluate("document.documentElement.scrollWidth") == 718


def test_a_long_module_tree_is_printed_to_its_end(visit, printed, samples):
    tab = visit(page(report_of(samples["trace"])))
    tab.get_by_role("button", name="Unfold all").click()
    text = printed(tab)
    tree = text[text.index("Backward work goes") : text.index("Flame graph")]
    assert len(re.findall(r"\d%", tree)) == 2 * samples["trace"].table("modules").height  # its total share and its own
    assert re.search(r"peak\n", tree)
