"""The charts as matplotlib draws them."""

import subprocess
import sys
from io import BytesIO
from itertools import pairwise

import matplotlib
import pytest
from matplotlib.image import imread

from analyze.model.errors import AnalyzeError
from analyze.render import plots
from analyze.render.charts import CHARTS, charts
from tests.builders import TraceBuilder
from tests.render.made import PEAK_PLOTS, SERVING_PLOTS, report_of, small_trace

pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning",  # a missing glyph, or a layout that collapsed
    "ignore::DeprecationWarning",  # pyparsing's are UserWarnings too, and old matplotlib sets them off
)


@pytest.mark.parametrize("kind", CHARTS)
def test_every_plot_is_drawn_with_its_text_inside_the_picture(samples, served, staged, grown, kind):
    results = dict.fromkeys(SERVING_PLOTS if kind == "trace" else (), served)
    results |= dict.fromkeys(staged.plots if kind == "ranks" else (), staged)
    results |= dict.fromkeys(samples[kind].plots, samples[kind])
    results |= dict.fromkeys(PEAK_PLOTS if kind == "diff" else (), grown)
    assert list(results) == list(CHARTS[kind])
    for name, result in results.items():
        figure = result.plot(name)
        figure.draw_without_rendering()
        inked, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
        assert inked.x0 >= 0 and inked.x1 <= width and inked.y0 >= 0 and inked.y1 <= height, name
        assert figure.axes[0].get_xlabel(), name


def test_bars_have_the_length_of_their_figures(small):
    axes = small.plot("classes").axes[0]
    assert [bar.get_width() for bar in axes.patches] == [300, 40]
    assert axes.get_xlabel() == "GPU time per step (µs)"


def test_the_timeline_gives_each_rows_share_of_the_window(small):
    axes = small.plot("timeline").axes[0]
    names, shares = ([text.get_text() for text in one.get_yticklabels()] for one in (axes, axes.child_axes[0]))
    rows = dict(zip(names, shares, strict=True))
    assert (rows["CPU: forward"], rows["GPU: gemm"], rows["GPU: elementwise"]) == ("8.0%", "30.0%", "4.0%")


def test_layer_numbers_do_not_collide_at_100_layers(tmp_path):
    trace = TraceBuilder()
    for layer in range(100):
        with trace.inside(f"module/layer/layers.{layer}"):
            trace.run("aten::mm")
    figure = trace.load(tmp_path).plot("layer_launches")
    figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in figure.axes[0].get_xticklabels()]
    assert len(figure.axes[0].patches) == 100 and len(boxes) >= 10
    assert all(left.x1 + 2 < right.x0 for left, right in pairwise(boxes))


def test_names_are_never_math_and_never_hidden(hostile):
    for name in ("category_phases", "layer_launches", "layer_time"):
        assert imread(BytesIO(plots.png(charts(report_of(hostile))[name]))).std() > 0  # broken math would raise
    names = {text.get_text() for text in hostile.plot("layer_launches").axes[0].get_legend().get_texts()}
    assert {"_hidden", r"\$\frac{\$ and \$x\$", r"+\u5c42 µ"} <= names


def test_a_wrong_name_or_missing_data_is_explained(small):
    with pytest.raises(AnalyzeError, match="Did you mean 'roofline'"):
        small.plot("rooflin")
    with pytest.raises(AnalyzeError, match=r"no data for the plot 'memory_peak'\. Use .*classes, parts, budget"):
        small.plot("memory_peak")


def test_the_users_settings_neither_matter_nor_change(small):
    usual = plots.png(charts(report_of(small))["idle"])
    with matplotlib.rc_context({"font.size": 30, "text.usetex": True, "savefig.facecolor": "black"}):
        before = dict(matplotlib.rcParams.copy())
        assert plots.png(charts(report_of(small))["idle"]) == usual
        assert dict(matplotlib.rcParams.copy()) == before


def test_matplotlib_is_imported_only_to_plot_and_pyplot_never(tmp_path):
    script = """
import sys, analyze
result = analyze.load(sys.argv[1])
result.plots, result.save(sys.argv[1] + ".html"), result.save(sys.argv[1] + ".xlsx")
print("matplotlib" in sys.modules)
result.plot("classes")
print("matplotlib" in sys.modules, "matplotlib.pyplot" in sys.modules)
"""
    command = [sys.executable, "-c", script, small_trace().write(tmp_path / "trace.json")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split() == [
        "False",
        "True",
        "False",
    ]
