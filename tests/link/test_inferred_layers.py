"""Layers from the order of work alone. Each model is spelled as letters, one per op."""

import gzip
import json
import random
from itertools import pairwise

import pytest

import analyze
from analyze.link.layers import order
from analyze.link.layers.order.mixers import mixer_groups
from analyze.link.layers.order.runs import find_runs
from analyze.link.layers.order.unsure import UnsureError
from tests.builders import AUTOGRAD, MAIN, SAMPLES, TraceBuilder

OPS = {
    "e": ("aten::embedding", "indexSelectLargeIndex"),
    "g": ("aten::index", "vectorized_gather_kernel"),
    "N": ("aten::native_layer_norm", "layer_norm_kernel"),
    "G": ("aten::mm", "sgemm"),
    "B": ("aten::bmm", "sgemm"),
    "A": ("aten::_flash_attention_forward", "flash_fwd_kernel"),
    "s": ("aten::_softmax", "softmax_warp_forward"),
    "a": ("aten::gelu", "elementwise_kernel<GeluCUDAKernelImpl>"),
    "+": ("aten::add", "elementwise_kernel<CUDAFunctor_add>"),
    "C": ("aten::cudnn_convolution", "xmma_fprop"),
    "D": ("aten::_conv_depthwise2d", "conv_depthwise2d_forward_kernel"),
    "c": ("aten::conv1d", "conv_depthwise2d_forward_kernel"),
    "p": ("aten::max_pool2d", "max_pool_forward"),
    "k": ("aten::topk", "gatherTopK"),
    "o": ("aten::argmax", "reduce_kernel<ReduceOp<ArgMaxOps>>"),
    "i": ("aten::index_add_", "indexFunc"),
    "m": ("selective_scan", "selective_scan_fwd_kernel"),
    "x": ("aten::mul", "elementwise_kernel<MulFunctor>"),
}
WEIGHTS = {"C": [8, 8, 1, 1], "D": [8, 1, 3, 3]}
MLP = "NGaG+"
LAYER, UNFUSED, DECODER = f"NGAG+{MLP}", f"NGBsBG+{MLP}", f"NGAG+NGGAG+{MLP}"


def moe(experts):
    return f"NGAG+NGsk{'GaGi' * experts}+"


def inferred(tmp_path, pieces, with_ops=True, with_shapes=False):
    """Each piece's (stack, layer), or None; a piece that is split between layers fails."""
    trace = TraceBuilder()
    for letter in "".join(pieces):
        if with_shapes and letter in WEIGHTS:
            dims, values = [[2, 8, 16, 16], WEIGHTS[letter]], {3: "[1, 1]", 4: "[0, 0]", 5: "[1, 1]"}
            trace.op("aten::convolution", trace.now - 0.25, 5, dims=dims, values=values)
        trace.run(*OPS[letter], host=4)
        trace.now += 1
    trace.events = [event for event in trace.events if with_ops or event["cat"] != "cpu_op"]
    places = iter(trace.load(tmp_path).table("launches").select("stack", "layer").rows())
    found = [{next(places) for _ in piece} for piece in pieces]
    assert all(len(one) == 1 for one in found), found
    return [place if place[1] is not None else None for (place,) in found]


def layers(count, stack="layers"):
    return [(stack, index) for index in range(count)]


@pytest.mark.parametrize("with_ops", [True, False])
@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        pytest.param(["e", *[LAYER] * 3, "NG"], [None, *layers(3), None], id="decoder"),
        pytest.param(["e", *[UNFUSED] * 3, "NG"], [None, *layers(3), None], id="unfused attention"),
        pytest.param(["e", *[LAYER] * 2, "N" + "Gxs+" * 5], [None, *layers(2), None], id="chunked loss"),
        pytest.param(["e", moe(9), moe(4), moe(7), "NG"], [None, *layers(3), None], id="expert loops"),
        pytest.param(["e", LAYER, moe(5), LAYER, moe(5), "N"], [None, *layers(4), None], id="every other layer sparse"),
        pytest.param(["e", LAYER, LAYER, "NG"] * 3, [None, *layers(2), None] * 3, id="several passes"),
        pytest.param(["G", LAYER, LAYER, "NG"] * 3, [None, *layers(2), None] * 3, id="passes with no embedding"),
        pytest.param([LAYER, LAYER, "N"] * 3, [*layers(2), None] * 3, id="passes with only a final norm"),
        pytest.param(
            ["e", LAYER, LAYER, "Ne", DECODER, DECODER, DECODER, "NG"],
            [None, *layers(2, "encoder"), None, *layers(3, "decoder"), None],
            id="two stacks",
        ),
        pytest.param(["e", *[f"NGmG+{MLP}", LAYER] * 2, "NG"], [None, *layers(4), None], id="state-space hybrid"),
        pytest.param(["e", *[f"NGxxG+{MLP}", LAYER] * 2, "NG"], [None, *layers(4), None], id="unknown mixer"),
        pytest.param(
            ["e", *[f"NGmG+{MLP}", f"NGNGNGAG+{MLP}"] * 2, "NG"], [None, *layers(4), None], id="normed queries"
        ),
        pytest.param(["e", *[LAYER, "NGAG+NGskgGaGg+"] * 2, "NG"], [None, *layers(4), None], id="gathers for experts"),
        pytest.param(["CNap", "CNaCN+a", "CNaCNCN+a", "CNaCN+a", "pG"], [None, *layers(3), None], id="residual blocks"),
    ],
)
def test_structures(tmp_path, pieces, expected, with_ops):
    assert inferred(tmp_path, pieces, with_ops) == expected


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        pytest.param(LAYER * 6, "nothing marks where a forward pass", id="six layers, or passes through fewer"),
        pytest.param("CapCapCapGaG", "no attention, scan or residual block repeats", id="no repeating block"),
        pytest.param("CNa" + "CNaCN+" * 2 + "CNaCN" * 2 + "CNaCN+" * 2, "not alike", id="blocks without a residual"),
        pytest.param(
            f"e{LAYER * 3}NG" + f"e{LAYER * 2}NG" * 2, "differ in depth", id="one pass deeper than the others"
        ),
        pytest.param("e" + (MLP * 4 + LAYER) * 2 + "NG", "some blocks have no", id="layers of an unknown kind"),
        pytest.param("C" + ("CNCaC+" * 2 + LAYER) * 3 + "NG", "some blocks have no", id="blocks of convolutions too"),
        pytest.param("".join(f"e{LAYER * depth}" for depth in (2, 2, 4, 2)), "differ in depth", id="stages"),
        pytest.param(f"NGoN{LAYER[1:]}" * 5 + LAYER, "most blocks are in no run", id="what looks like sampling"),
        pytest.param((LAYER + moe(2)) * 3, "layers with experts", id="every other layer sparse, with no stem"),
    ],
)
def test_no_answer_rather_than_a_wrong_one_and_the_reason(tmp_path, model, reason):
    assert inferred(tmp_path, [model]) == [None]
    result = analyze.load(tmp_path / "trace.json")
    assert result.summary["layers"] is None
    assert reason in result.summary["no_layers_reason"]
    assert reason in result._repr_markdown_()


@pytest.mark.parametrize("with_ops", [True, False])
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("depths", [(2, 2, 6, 2), (2, 2, 2, 2), (1, 2, 3)])
@pytest.mark.parametrize(
    ("blocks", "merging"),
    [
        pytest.param((UNFUSED, f"NxGBsBGx+{MLP}"), "NG", id="shifted windows"),
        pytest.param((f"NoGBsBG+{MLP}",), "oCN", id="an argmax in each block"),
        pytest.param((LAYER,), "oCN", id="an argmax between stages"),
        pytest.param((f"NGAG+o{MLP}", LAYER), "NG", id="an argmax after every other attention"),
    ],
)
def test_the_blocks_of_all_stages_are_layers(tmp_path, blocks, merging, depths, passes, with_ops):
    stages = ["".join(blocks[index % len(blocks)] for index in range(depth)) for depth in depths]
    trace = TraceBuilder()
    for letter in f"CN{merging.join(stages)}NpG" * passes:
        trace.run(*OPS[letter])
    trace.events = [event for event in trace.events if with_ops or event["cat"] != "cpu_op"]
    result = trace.load(tmp_path)
    assert result.summary["layers"] == sum(depths)
    mlps = result.table("launches").filter(name=OPS["a"][1])
    assert mlps["layer"].to_list() == [*range(sum(depths))] * passes


@pytest.mark.parametrize("head", ["NGo", "NGaxo", "NG+xo", "Go"], ids=["plain", "soft cap", "penalty", "unknown norm"])
def test_a_chosen_token_ends_a_pass_that_nothing_else_marks(tmp_path, head):
    one, expected = [LAYER, LAYER, LAYER, head], [*layers(3), None]
    assert inferred(tmp_path, ["GG", *one * 3]) == [None, *expected * 3]


def test_a_lookup_right_after_a_convolution_that_is_a_mixer():
    layer = f"NGcaNNxG+{MLP}"
    runs = find_runs(f"G{layer * 2}NGcaeNNxG+{MLP}{layer}N", [0] * 99, is_whole=True)
    assert [run.signature.layers for run in runs] == [3]


def test_the_worked_example():
    text = f"e{LAYER * 3}NG"
    assert text in order.__doc__.replace(" ", "")
    assert mixer_groups(text) == [[3], [13], [23]]
    assert [run.cuts for run in find_runs(text, [0] * len(text), is_whole=False)] == [[1, 11, 21, 31]]


@pytest.mark.parametrize("text_passes", [1, 3])
@pytest.mark.parametrize("vision_passes", [1, 2])
def test_a_vision_tower_stays_apart_however_often_it_runs(tmp_path, vision_passes, text_passes):
    vision, text = ["Ce", LAYER, LAYER, "NG"], ["e", LAYER, LAYER, LAYER, "NG"]
    expected = [None, *layers(2, "stack 0"), None] + [None, *layers(3, "stack 1"), None] * text_passes
    assert inferred(tmp_path, (vision + text * text_passes) * vision_passes) == expected * vision_passes


def test_sampling_between_passes_hides_no_unknown_mixer(tmp_path):
    model = ["e", f"NGxxG+{MLP}", LAYER, f"NGxxG+{MLP}", LAYER, "NGk"]
    assert inferred(tmp_path, model * 3) == [None, *layers(4), None] * 3


@pytest.mark.parametrize(
    "passes",
    [
        pytest.param([f"NGcaGmBG+{MLP}", f"NGcaGxG+{MLP}", f"NGcaGxG+{MLP}"], id="a scan that decoding skips"),
        pytest.param(["NGcaNNxG+NGsk" + "GaGi" * 3 + "+"], id="a delta rule with normed queries and keys"),
        pytest.param([f"NGcGcGNNGAG+{MLP}"], id="short convolutions inside attention"),
    ],
)
def test_a_mixer_of_several_steps_makes_one_layer(tmp_path, passes):
    pieces = [piece for layer in passes for piece in ("e", layer, layer, layer, "NG")]
    assert inferred(tmp_path, pieces) == [None, *layers(3), None] * len(passes)


@pytest.mark.parametrize(
    ("blocks", "is_detected"),
    [
        pytest.param(["DNaCNa"] * 3, True, id="separable"),
        pytest.param(["DNaCN", "CNaDNaCN", "CNaDNaCNx+"], True, id="inverted residuals"),
        pytest.param(["DNapCaCxCN", "CNaDNaCN", "CNaDNapCaCxCN+"], True, id="squeeze and excite"),
        pytest.param(["DNCNaCNaDNCNa", "CNaDNCNa", "CNaDNCNa"], False, id="two branches"),
        pytest.param(["CNa+", "CNaCNCNaCN+", "CNaDNaCN", "CNaDNaCN+"], False, id="early blocks of another form"),
    ],
)
def test_depthwise_blocks_over_two_passes(tmp_path, blocks, is_detected):
    expected = [None, *(layers(len(blocks)) if is_detected else [None] * len(blocks)), None]
    assert inferred(tmp_path, ["CNa", *blocks, "CNapG"] * 2, with_shapes=True) == expected * 2


@pytest.mark.parametrize(("stem", "block"), [("C+Nap", "C+NaC+N+a"), ("Cp", "+NaC+NaC+")])
def test_batch_norm_counters_on_the_cpu_are_no_residuals(tmp_path, stem, block):
    trace = TraceBuilder(device=None)
    for letter in stem + block * 3 + "pG":
        trace.op(OPS[letter][0], trace.now, 5)
        trace.now += 10
    for name in ("convolution_backward", "native_batch_norm_backward"):  # here nothing lies between the two
        trace.node(name, trace.now, 8, seq=1, tid=MAIN)
        trace.op(f"aten::{name}", trace.now + 1, 5)
        trace.now += 10
    assert trace.load(tmp_path).summary["layers"] == 3


def test_reentrant_reruns_and_their_backward(tmp_path):
    trace = TraceBuilder()
    for layer in range(3):
        trace.op("CheckpointFunction", trace.now - 0.5, 10 * len(LAYER), seq=layer)
        for letter in LAYER:
            trace.run(*OPS[letter])
        trace.now += 1
    for layer in (2, 1, 0):
        trace.node("CheckpointFunctionBackward", trace.now, 10 * len(LAYER) + 30, seq=layer)
        trace.now += 1
        for letter in LAYER:
            trace.run(*OPS[letter], tid=AUTOGRAD, seq=100 + layer if letter == "G" else 200)
        trace.node("MmBackward0", trace.now, 14, seq=100 + layer, forward_thread=2)
        trace.now += 1
        trace.run(*OPS["G"], tid=AUTOGRAD)
        trace.now += 30
    counts = trace.load(tmp_path).table("layers").drop_nulls("layer").select("recompute_launches", "backward_launches")
    assert counts.rows() == [(len(LAYER), 1)] * 3


@pytest.mark.parametrize("name", ["train", "moe_loop", "moe_grouped", "padded"])
def test_inference_agrees_with_module_ranges(tmp_path, name):
    sample = SAMPLES / f"{name}.pt.trace.json.gz"
    document = json.loads(gzip.decompress(sample.read_bytes()))
    document["traceEvents"] = [e for e in document["traceEvents"] if not e.get("name", "").startswith("module/")]
    (tmp_path / "bare.json").write_text(json.dumps(document))
    ranged, bare = analyze.load(sample), analyze.load(tmp_path / "bare.json")
    assert (bare.summary["layers"], bare.summary["layer_source"]) == (ranged.summary["layers"], "inferred")
    named, found = ranged.table("launches")["layer"], bare.table("launches")["layer"]
    assert named.eq_missing(found).filter(named.is_not_null()).mean() > 0.97


def test_layers_with_the_same_products_get_as_many_each_however_they_were_fused():
    # A diffusion block has 14 GEMMs. In every other one, the compiler repeats an activation before the first two.
    plain, repeated = "xGNxGNGGaGNGGaGNGNGNGNGNGGxA", "xGNxGNaGGaGNGGaGNGNGNGNGNGGxA"
    text = "GaGGaGaGCGGNGNGNGNGNGGxA" + (plain + repeated) * 2 + plain + "xGNGGaGNG"
    (run,) = find_runs(text, [0] * len(text), True)
    assert [text[start:end].count("G") for start, end in pairwise(run.cuts[:-1])] == [14] * 5


@pytest.mark.parametrize("letters", [LAYER, "NGA", "NGBsa+x"])
def test_ops_in_random_order_are_no_layers(tmp_path, letters):
    assert inferred(tmp_path, ["".join(random.Random(0).choices(letters, k=3000))]) == [None]


def test_no_model_has_thousands_of_layers():
    with pytest.raises(UnsureError, match="than any model has"):
        find_runs(text := f"e{LAYER * 1001}NG", [0] * len(text), is_whole=True)


@pytest.mark.parametrize("repeated", ["G", "B", "C", "s", "+", "Ga", "Gx", "Cx"])
def test_a_long_run_of_one_op_does_not_stall_the_search(repeated):
    """A search that starts again from each op would need hours for these."""
    text = f"e{UNFUSED * 2}B{repeated * 200_000}N"
    assert len(mixer_groups(text)) == 2
