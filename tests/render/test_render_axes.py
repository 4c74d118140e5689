"""An axis whose ticks have names, as a picture and on the page."""

from itertools import pairwise

import pytest

from analyze.render.charts import CHARTS
from analyze.render.charts.model import Axis, Curve, Curves
from analyze.render.formats import Style, render
from analyze.render.plots.draw import drawn
from tests.render.made import report_of


def named_runs(count):
    places, names = list(range(1, count + 1)), [f"nightly-build-{place:06}" for place in range(1, count + 1)]
    curves = [
        Curve("step", "#4477AA", "dots", places, [5.0] * count, [0.0] * count, names),
        Curve("", "#4477AA", "guide", places, [5.0] * count),
    ]
    return Curves("Runs", "", "steps", Axis("Run", ticks=places, names=names), Axis("Step", "ms"), curves)


@pytest.mark.parametrize("count", [1, 4, 1000])
def test_a_picture_has_the_last_name_and_none_that_overlap(count):
    figure = drawn(named_runs(count))
    figure.png()
    (axes,) = figure.axes
    texts = sorted(axes.get_xticklabels(), key=lambda text: text.get_position())
    boxes = [text.get_window_extent(dpi=figure.dpi) for text in texts]
    assert texts[-1].get_text() == f"nightly-build-{count:06}" and axes.get_xlim() == (0.5, count + 0.5)
    assert all(one.x1 < other.x0 for one, other in pairwise(boxes))
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["step"]


@pytest.mark.parametrize(("count", "width"), [(1, 1280), (7, 1280), (1000, 390)])
def test_so_has_the_page(small, visit, monkeypatch, count, width):
    monkeypatch.setitem(CHARTS, "trace", {"runs": lambda _: named_runs(count)})
    plot = visit(render(report_of(small), None, "html", Style()), width).locator("#plot-runs")
    texts, frame = plot.locator("text", has_text="nightly").all(), plot.locator("svg").bounding_box()
    spans = [(box["x"], box["x"] + box["width"]) for text in texts if (box := text.bounding_box())]
    assert texts[-1].text_content() == f"nightly-build-{count:06}"
    edges = [frame["x"], *(edge for span in spans for edge in span), frame["x"] + frame["width"]]
    assert edges == sorted(edges)
    assert plot.locator("circle title").first.text_content() == "nightly-build-000001\n5 ms"
    assert plot.locator(".legend li").all_text_contents() == ["step"]
