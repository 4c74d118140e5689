from xml.etree import ElementTree

import polars as pl
from pytest import approx

from analyze.render import palette
from analyze.render.flame.picture import svg
from analyze.render.flame.stacks import boxes, folded
from tests.render.made import MARKUP, report_of, with_frames

SVG = "{http://www.w3.org/2000/svg}"


def with_stacks(result, *rows):
    frame = pl.DataFrame(list(rows), schema={"call_stack": pl.String, "gpu_us": float, "cpu_us": float}, orient="row")
    return with_frames(report_of(result), flame=frame)


def drawn(picture):
    groups = ElementTree.fromstring(picture).iter(f"{SVG}g")
    return {group.find(f"{SVG}title").text: group.find(f"{SVG}rect").attrib for group in groups}


def test_folded_stacks_are_whole_nanoseconds_with_no_zeros(small):
    report = with_stacks(small, ("", 1.5, 0), ("a;b", 0.007, 2), ("a;new\nline", 0, 3))
    assert folded(report, "gpu") == b"(no stack) 1500\na;b 7\n"
    assert folded(report, "cpu") == b"a;b 2000\na;new\\nline 3000\n"


def test_folded_stacks_add_up_to_the_gpu_time(small):
    lines = folded(report_of(small), "gpu").decode().splitlines()
    assert sum(int(line.rpartition(" ")[2]) for line in lines) == 680_000


def test_boxes_lie_under_their_callers_and_kernels_have_their_class_colour(small):
    found = drawn(svg(with_stacks(small, ("a", 10, 0), ("a;gemm_kernel", 50, 0), ("b", 40, 0)), "gpu"))
    assert list(found) == [
        "all: 100 µs, 100.0%",
        "a: 60.0 µs, 60.0%",
        "gemm_kernel: 50.0 µs, 50.0%",
        "b: 40.0 µs, 40.0%",
    ]
    whole, a, kernel, b = found.values()
    assert float(kernel["width"]) / float(whole["width"]) == approx(0.5, abs=0.001)
    assert float(b["x"]) - float(a["x"]) == approx(0.6 * float(whole["width"]), abs=1)
    assert kernel["x"] == a["x"] and int(kernel["y"]) > int(a["y"]) == int(b["y"])
    assert kernel["fill"] == palette.CLASS["gemm"]


def test_thin_frames_are_counted_when_left_out(small):
    report = with_stacks(small, ("a;wide", 1e6, 0), ("a;thin", 1, 0), ("b;c", 2, 0))
    kept, left_out = boxes(report, report.table("flame"), "gpu", 4)
    assert ([box.name for box in kept], left_out) == (["all", "a", "wide", "b"], 2)
    assert b"3 frames too thin to draw" in svg(report, "gpu")


def test_launcher_frames_are_one_box_and_modules_go_by_their_names(small):
    launcher = ";".join(f"run.py({line}): start{line}" for line in range(15))
    report = with_stacks(
        small,
        (f"{launcher};nn.Module: Net_0;net.py(3): forward;gemm_kernel", 95, 0),
        ("run.py(0): start0;run.py(1): start1;log.py(9): write;copy", 5, 0),
        ("short.py(1): a;short.py(2): b;aten::add", 50, 0),
    )
    found, _ = boxes(report, report.table("flame"), "gpu", 100)
    assert [(box.depth, box.name, box.width_ns // 1000) for box in found] == [
        (0, "all", 150),
        (1, "15 outer frames, down to run.py(14): start14", 100),
        *((2, "Net_0", 95), (3, "net.py(3): forward", 95), (4, "gemm_kernel", 95)),
        *((2, "log.py(9): write", 5), (3, "copy", 5)),
        *((1, "short.py(1): a", 50), (2, "short.py(2): b", 50), (3, "aten::add", 50)),
    ]
    assert found[1].folded == launcher.split(";") and launcher.encode() in folded(report, "gpu")


def test_the_picture_is_per_step(small):
    assert b"340 \xc2\xb5s per step" in svg(report_of(small), "gpu")


def test_names_stay_text_in_the_picture(hostile):
    picture = svg(report_of(hostile), "gpu")
    tags = {element.tag.removeprefix(SVG) for element in ElementTree.fromstring(picture).iter()}
    assert tags == {"svg", "g", "rect", "text", "title"}
    assert any(title.startswith(MARKUP) for title in drawn(picture))


def test_no_stacks_make_an_empty_picture(small):
    assert folded(with_stacks(small), "gpu") == b"" and drawn(svg(with_stacks(small), "gpu")) == {}
