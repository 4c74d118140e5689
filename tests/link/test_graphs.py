"""Replayed kernels get their op, shapes and module from a capture or from a run without graphs."""

import polars as pl
import pytest

import analyze
from analyze import AnalyzeError
from tests.builders import AUTOGRAD, TraceBuilder, by, codes
from tests.link.graph_traces import (
    GEMM,
    WIDTH,
    Launch,
    captured,
    eager,
    elementwise,
    flops,
    head,
    issue,
    layer,
    model,
    packed,
    pieces,
    replay,
    replayed,
    stem,
)

GEMM_MODULES = ["layers.0.mlp"] * 2 + ["layers.1.mlp"] * 2 + ["lm_head"]
REFERENCES = {
    "cuda capture": captured,
    "rocm capture": lambda launches: captured(launches, rocm=True),
    "eager run": eager,
}
each_reference = pytest.mark.parametrize("reference", REFERENCES.values(), ids=REFERENCES)


@pytest.fixture
def join(tmp_path):
    return lambda trace, other: trace.load(tmp_path, graphs=other.write(tmp_path / "other.json"))


@pytest.fixture
def capture_folder(tmp_path):
    (folder := tmp_path / "capture_traces").mkdir()
    for rows in (8, 16, 32):
        captured(*pieces(rows)).write(folder / f"graph_{rows}.json")
    return folder


def gemms(result, column="module"):
    return result.table("launches").filter(pl.col("class") == "gemm")[column].to_list()


@each_reference
def test_each_replay_gets_ops_shapes_modules_and_layers(join, reference):
    result = join(replayed(model(16), steps=3), reference(model(16)))
    assert (result.summary["gemm_flops"], result.summary["layers"]) == (3 * flops(16), 2)
    assert (gemms(result), gemms(result, "layer")) == (3 * GEMM_MODULES, 3 * [0, 0, 1, 1, None])
    assert gemms(result, "shapes")[0] == "bf16[16,64] bf16[64,256]"
    assert (result.summary["graph_matched_share"], codes(result)) == (1, [])


def test_the_tables_add_up_with_reference_ops(join):
    result = join(replayed(model(16), steps=3), captured(model(16)))
    gemm_us = 3 * (5 * 5 + 1)  # five kernels, and the memset of one
    mm = result.table("ops").filter(op="aten::mm").select("calls", "self_gpu_us", "total_gpu_us", "self_cpu_us")
    assert mm.row(0) == (15, gemm_us, gemm_us, 0)
    for table in ("ops", "modules", "categories"):
        assert result.table(table)["self_gpu_us"].sum() == result.summary["gpu_time_us"] == 3 * (10 * 5 + 1)
    assert by(result, "modules", "module", "total_gpu_us")["layers.1"] == 3 * 4 * 5
    assert by(result, "modules", "module", "calls")["layers.1"] is None  # no call of it is in the trace
    assert by(result, "flame", "call_stack", "gpu_us")[f"step;layers.0.mlp;aten::mm;{GEMM}"] == 3 * 2 * 5


@each_reference
@pytest.mark.parametrize("other", [model(32), model(16, layers=3), model(16)[::-1]], ids=["batch", "depth", "order"])
def test_what_does_not_fit_gives_nothing(join, reference, other):
    result = join(replayed(model(16)), reference(other))
    assert (result.summary["gemm_flops"], result.summary["graph_matched_share"]) == (None, 0)
    assert set(gemms(result)) == {None} and {"graph_mismatch", "graph_replay"} <= set(codes(result))


@pytest.mark.parametrize("reference", [captured, eager])
def test_a_model_with_one_wider_layer_does_not_fit(join, reference):
    def built(widths):
        launches = [launch for index, hidden in enumerate(widths) for launch in layer(index, 64, hidden)]
        vectorized = "void at::native::vectorized_elementwise_kernel<8, at::native::GeluCUDAKernelImpl>(int)"
        return [
            launch._replace(kernel=vectorized, blocks=64 * launch.dims[0][1] // 1024)
            if launch.op == "aten::gelu"
            else launch
            for launch in launches
        ]

    usual, wider = built([256] * 12), built([256] * 11 + [512])
    assert codes(join(replayed(wider), reference(wider))) == []
    assert "graph_mismatch" in codes(join(replayed(wider), reference(usual)))
    assert "graph_mismatch" in codes(join(replayed(usual), reference(wider)))


def test_with_no_grids_another_batch_size_shows_in_the_time(join):
    assert join(replayed(model(16), has_grids=False, dur=6), eager(model(16))).summary["gemm_flops"] == flops(16)
    assert "graph_mismatch" in codes(join(replayed(model(32), has_grids=False, dur=10), eager(model(16))))


def test_a_generated_kernels_grid_must_fit_its_element_count(join):
    def capture(elements):
        trace = captured([Launch("triton_poi_fused_add_0", [[elements], []], "")])
        (op,) = (event for event in trace.events if event["cat"] == "cpu_op")
        op["args"] |= {"kernel_hash": "c1", "kernel_kwargs": "XBLOCK=256", "Concrete Inputs": ["", str(elements)]}
        return trace

    graph = [Launch("", [], "triton_poi_fused_add_0", blocks=4)]
    assert join(replayed(graph), capture(1000)).summary["graph_matched_share"] == 1
    assert join(replayed(graph), capture(2000)).summary["graph_matched_share"] == 0


def test_only_the_graph_that_does_not_fit_goes_without(join):
    result = join(replayed(model(16), model(48)), captured(model(16), model(8)))
    assert (result.summary["gemm_flops"], result.summary["graph_matched_share"]) == (flops(16), 0.5)
    assert gemms(result) == GEMM_MODULES + [None] * 5
    assert "1 of 2 graph replays" in {w["code"]: w["message"] for w in result.warnings}["graph_mismatch"]


def test_an_eager_run_may_differ_between_its_matrix_kernels(join):
    fused = [
        launch._replace(kernel="triton_poi_fused_gelu_0") if launch.op == "aten::gelu" else launch
        for launch in model(16)
    ]
    result = join(replayed(fused), eager(model(16)))
    assert (result.summary["gemm_flops"], gemms(result)) == (flops(16), GEMM_MODULES)
    strangers = result.table("launches").filter(kernel="triton_poi_fused_gelu_0")
    assert strangers.select("op", "phase", "layer").rows() == [(None, "forward", 0), (None, "forward", 1)]
    assert (result.summary["graph_matched_share"], codes(result)) == (41 / 51, ["graph_replay"])


def test_an_op_that_ran_another_kernel_gives_no_shapes(join):
    run = model(16, layers=6)
    graph = [*run[:2], run[2]._replace(kernel="nvjet_sm90_tst_192x8_TNT"), *run[3:]]
    result = join(replayed(graph), eager(run))
    assert result.summary["gemm_flops"] == flops(16, layers=6) - 2 * 16 * 4 * WIDTH**2
    assert "partial_flops" in codes(result)


@pytest.mark.parametrize(
    "reference", [captured(*pieces(16, 4)), eager(model(16, 4), model(16, 4))], ids=["capture", "eager run"]
)
def test_pieces_that_are_alike_go_by_their_order_even_from_the_middle_of_a_step(join, reference):
    whole = pieces(16, 4)
    result = join(replayed(*whole[3:], *whole), reference)
    assert gemms(result, "layer") == [2, 2, 3, 3, None, 0, 0, 1, 1, 2, 2, 3, 3, None]


def test_eager_work_between_two_pieces_of_a_layer_is_in_that_layer(join):
    first, second = layer(0, 16), layer(1, 16)
    graphs = [stem(16) + first[:2], first[2:] + second[:2], second[2:] + head(16)]
    trace = TraceBuilder()
    for graph in graphs:
        replay(trace, graph)
        issue(trace, [Launch("vllm::unified_attention", [], "flash_fwd_kernel")])
    launches = join(trace, captured(*graphs)).table("launches")
    assert launches.filter(kernel="flash_fwd_kernel")["layer"].to_list() == [0, 1, None]


def test_a_module_outside_the_layers_stays_there_when_it_runs_in_the_middle_of_one(join):
    rotary = Launch("aten::cos", [[16, WIDTH]], elementwise("cos"), modules=("module/embedding/rotary",))
    graph = [*layer(0, 16)[:2], rotary, *layer(0, 16)[2:], *layer(1, 16)]
    assert by(join(replayed(graph), captured(graph)), "launches", "module", "layer")["rotary"] is None


@each_reference
def test_parallel_streams_may_run_in_another_order_than_they_were_launched(join, reference):
    def branch(name, columns, activation, stream):
        around = (f"module/mlp/{name}",)
        return [
            Launch("aten::mm", [[16, WIDTH], [WIDTH, columns]], GEMM, modules=around, stream=stream),
            Launch(f"aten::{activation}", [[16, columns]], elementwise(activation), modules=around, stream=stream),
        ]

    gate, up = branch("gate", 128, "tanh", 9), branch("up", 512, "silu", 7)
    graph = [*stem(16), up[0], gate[0], gate[1], up[1], *head(16)]
    result = join(replayed(graph), reference([*stem(16), *gate, *up, *head(16)]))
    assert list(zip(gemms(result), gemms(result, "stream"), strict=True)) == [("up", 7), ("gate", 9), ("lm_head", 7)]


def test_named_kernels_match_even_if_their_branches_are_shown_on_one_stream(join):
    launches = model(16)
    result = join(replayed([launches[1], launches[0], *launches[2:]]), captured(launches, rocm=True))
    assert gemms(result) == GEMM_MODULES


def test_a_folder_beside_the_trace_is_found_and_grids_choose_the_batch_size(tmp_path, capture_folder):
    result = replayed(*pieces(16), around="execute_context_0(0)_generation_13(13)").load(tmp_path)
    assert (result.summary["gemm_flops"], gemms(result), codes(result)) == (flops(16), GEMM_MODULES, [])
    layers_only = replayed(layer(0, 32), layer(1, 32)).load(tmp_path)
    assert layers_only.summary["gemm_flops"] == flops(32) - flops(32, layers=0)


@pytest.mark.parametrize(
    ("annotation", "rows"),
    [
        ("execute_context_0(0)_generation_13(13)", 16),
        ("execute_context_1(20)_generation_3(3)", 32),
        ("execute_5_context_0(sq0sk0sqsq0sqsk0)_generation_5(sq5sk99sqsq5sqsk99)", 8),
        ("step[DECODE bs=16]", 16),
        ("step[EXTEND bs=1 toks=17]", 32),
    ],
)
def test_with_no_grids_the_engines_count_of_tokens_chooses(tmp_path, capture_folder, annotation, rows):
    result = replayed(*pieces(rows), around=annotation, has_grids=False).load(tmp_path)
    assert (result.summary["gemm_flops"], codes(result)) == (flops(rows), [])


@pytest.mark.parametrize("annotation", [None, "step[DECODE bs=48]"])
def test_an_unknown_batch_size_gives_modules_but_no_shapes(tmp_path, capture_folder, annotation):
    result = replayed(*pieces(16), around=annotation, has_grids=False).load(tmp_path)
    assert (result.summary["gemm_flops"], gemms(result)) == (None, GEMM_MODULES)
    assert "graph_shapes" in codes(result)


def test_a_capture_inside_the_trace_is_found_and_does_no_work_itself(tmp_path):
    result = replayed(model(16), steps=2, trace=captured(model(16))).load(tmp_path)
    assert (result.summary["gemm_flops"], result.summary["layers"], codes(result)) == (2 * flops(16), 2, [])
    assert gemms(result) == 2 * GEMM_MODULES


def test_captures_in_the_header_go_to_the_replays_that_name_them(tmp_path):
    kept = {"3": packed(captured(layer(0, 8))), "4": packed(captured(layer(1, 32)))}
    trace = TraceBuilder(kinetoscope={"format": 1, "graph_captures": kept})
    with trace.inside("graph/4"):
        replay(trace, layer(1, 32), has_grids=False)
    trace.node("CompiledFunctionBackward", trace.now, 100, seq=1)
    trace.now += 2
    with trace.inside("graph/3", tid=AUTOGRAD):
        first = len(trace.events)
        replay(trace, layer(0, 8), has_grids=False)
        trace.events[first]["tid"] = AUTOGRAD
    result = trace.load(tmp_path)
    assert gemms(result) == ["layers.1.mlp"] * 2 + ["layers.0.mlp"] * 2
    assert gemms(result, "phase") == ["forward"] * 2 + ["backward"] * 2
    assert result.summary["gemm_flops"] == 2 * (8 + 32) * 8 * WIDTH**2
    assert result.table("ranges")["range"].to_list() == [None]  # the marks are capture's, not the user's


@pytest.mark.parametrize("text", ["not base64!", "AAAA", 7])
def test_a_damaged_capture_in_the_header_costs_only_itself(tmp_path, text):
    trace = TraceBuilder(kinetoscope={"format": 1, "graph_captures": {"0": text}})
    result = replayed(model(16), around="graph/0", trace=trace).load(tmp_path)
    assert result.summary["kernels"] == 10 and {"unreadable_trace", "graph_replay"} <= set(codes(result))


def test_a_damaged_file_beside_the_trace_is_a_warning_but_one_that_was_asked_for_an_error(tmp_path, capture_folder):
    (broken := capture_folder / "graph_64.json").write_text("")
    trace = replayed(*pieces(16))
    result = trace.load(tmp_path)
    assert (result.summary["gemm_flops"], codes(result)) == (flops(16), ["unreadable_trace"])
    assert str(tmp_path) not in result.warnings[0]["message"]
    with pytest.raises(AnalyzeError, match=r"graph_64\.json"):
        trace.load(tmp_path, graphs=broken)
    with pytest.raises(AnalyzeError, match=r"nowhere: no such file or folder.*--graphs"):
        trace.load(tmp_path, graphs=tmp_path / "nowhere")


def test_the_cache_follows_the_other_trace(tmp_path, monkeypatch):
    monkeypatch.setattr("analyze.run.cache.SMALLEST_PLAIN_BYTES", 1)
    path, other = replayed(model(16)).write(tmp_path / "trace.json"), tmp_path / "other.json"
    for rows, expected in [(16, flops(16)), (32, None), (16, flops(16))]:
        captured(model(rows)).write(other)
        assert analyze.load(path, graphs=other).summary["gemm_flops"] == expected
        assert analyze.load(path, graphs=other, steps=0).summary["gemm_flops"] == expected  # from cached links
    assert analyze.load(path).summary["gemm_flops"] is None


def test_a_trace_with_no_replay_says_that_the_other_one_was_of_no_use(join):
    result = join(eager(model(16)), captured(model(16)))
    assert (result.summary["graph_matched_share"], codes(result)) == (None, [])
    assert "graphs changes nothing" in result._repr_markdown_()


def test_the_other_trace_is_never_overwritten(tmp_path, join):
    result = join(replayed(model(16)), captured(model(16)))
    with pytest.raises(AnalyzeError, match=r"other\.json"):
        result.save(tmp_path / "other.json")
