"""Python stacks of a model in stages, and of a recursion."""

from itertools import count

import pytest

from tests.builders import TraceBuilder
from tests.link.test_deep_nesting import KERNEL_US, nested
from tests.link.test_layer_sources import frame


def test_a_stage_that_is_called_a_layer_is_none(tmp_path):
    trace = TraceBuilder()
    for stage, blocks in enumerate([range(2), range(2, 3), range(3, 7)]):
        with frame(trace, f"BasicLayer_{stage}"):
            for at in blocks:
                with frame(trace, f"SwinBlock_{at}"):
                    for part in ("Attention", "Mlp"):
                        with frame(trace, f"{part}_{at}"), frame(trace, f"Linear_{at}"):
                            trace.run("aten::mm")
    assert trace.load(tmp_path).summary["layers"] == 7


@pytest.mark.parametrize(
    "halves",
    [(["ConvBlock", "Conv2d"],) * 2, (["Residual", "Attention", "Linear"], ["Residual", "Attention", "Linear"])],
    ids=["plain parts", "two attentions"],
)
def test_a_layer_of_two_halves_is_no_stage(tmp_path, halves):
    trace = TraceBuilder()

    def call(classes, number):
        with frame(trace, f"{classes[0]}_{number}"):
            call(classes[1:], number) if classes[1:] else trace.run("aten::mm")

    for layer in range(3):
        with frame(trace, f"Layer_{layer}"):
            for half, classes in enumerate(halves):
                call(classes, 2 * layer + half)
    assert trace.load(tmp_path).summary["layers"] == 3


ATTENTION, MLP, CONVOLUTIONS = ("Attention", "Linear"), ("Mlp", "Linear"), ("ConvEncoder", "Conv2d")
BLOCK = ("EncoderBlock", ATTENTION, MLP)


@pytest.mark.parametrize(
    ("stage", "layers"),
    [
        (("Stage", *[("ResidualLayer", half) for half in (ATTENTION, MLP) * 2]), None),
        (("MobileLayer", CONVOLUTIONS, ("Transformer", BLOCK, BLOCK)), None),
        (("Stage", CONVOLUTIONS, CONVOLUTIONS, BLOCK), None),
        (("Stage", CONVOLUTIONS, BLOCK, BLOCK), 4),
    ],
    ids=["halves of blocks", "blocks further down", "most blocks not named so", "a downsampler before the blocks"],
)
def test_what_is_called_a_layer_counts_only_if_it_is_the_models_block(tmp_path, stage, layers):
    trace, numbers = TraceBuilder(), count()

    def call(module):
        name, *parts = [module] if isinstance(module, str) else module
        with frame(trace, f"{name}_{next(numbers)}"):
            trace.run("aten::add")  # so that the order of the work shows nothing
            for part in parts:
                call(part)

    call(("Model", stage, stage))
    assert trace.load(tmp_path).summary["layers"] == layers


@pytest.mark.parametrize("cat", ["python_function", "user_annotation"])
def test_a_deep_stack_keeps_its_outer_callers_its_last_frame_and_all_time(tmp_path, cat):
    names = [f"walk.py({level}): visit" for level in range(1000)]
    flame = nested(names, cat).load(tmp_path).table("flame")
    on_gpu = dict(flame.select("call_stack", "gpu_us").rows())
    assert on_gpu[";".join([*names[:250], "aten::add", "some_kernel"])] == KERNEL_US
    assert on_gpu[";".join([*names[:250], "(deeper callers)", names[-1], "aten::add", "some_kernel"])] == KERNEL_US
    assert flame["gpu_us"].sum() == 1000 * KERNEL_US
    assert flame["call_stack"].str.count_matches(";").max() == 253
