"""torch.compile, CUDA graphs and channels last, and what each does to the others."""

import pytest
from pytest import approx

from tests.actions.net import BYTES_PER_US, FP32, Op, actions_in, gemm_us, gpu_after, net, plan, product
from tests.findings.loop import Loop

ROWS, WIDTH = 8192, 4096
GEMM = product(ROWS, WIDTH, WIDTH, 1100)
PASS_US = 4 * ROWS * WIDTH / (0.8 * BYTES_PER_US)  # to read and write one such tensor in bf16: 108 µs
POINTWISE = Op("aten::tanh", [[ROWS, WIDTH]], 120)
IMAGE = [64, 64, 56, 56]


def test_a_chain_becomes_one_pass_and_the_products_stay(tmp_path):
    trace = net(GEMM, *[POINTWISE] * 6, GEMM)
    assert gpu_after(trace, tmp_path, "compile") == approx(2 * 1100 + 2 + 1.1 * PASS_US, rel=0.002)
    assert actions_in(plan(trace, tmp_path)) == ["compile"]


@pytest.mark.parametrize("op", ["aten::sort", "torchvision::nms"])
def test_what_the_compiler_does_not_write_stays(tmp_path, op):
    trace = net(GEMM, *[Op(op, [[ROWS, WIDTH]], 900, "some_kernel")] * 3, GEMM)
    assert gpu_after(trace, tmp_path, "compile") == approx(2 * 1100 + 3 * 900)


def test_the_compiler_fuses_the_casts_that_autocast_adds(tmp_path):
    up, power = product(ROWS, WIDTH, WIDTH, 15_000, FP32), Op("aten::pow", [[ROWS, WIDTH]], 220, dtype=FP32)
    trace = net(up, power, up)
    eager, compiled = gpu_after(trace, tmp_path, "autocast"), gpu_after(trace, tmp_path, "compile", "autocast")
    # Between the products, two casts and the power become about one pass.
    assert 2 * PASS_US < eager - compiled < 5 * PASS_US
    assert compiled == gpu_after(trace, tmp_path, "autocast", "compile")


def test_the_compiler_pads_but_the_plan_names_the_odd_width(tmp_path):
    odd = Op("aten::mm", [[ROWS, WIDTH], [WIDTH, 50_257]], 80_000, "cutlass_tensorop_bf16_align1")
    trace = net(odd, POINTWISE, POINTWISE)
    assert gpu_after(trace, tmp_path, "compile") < 1.2 * gemm_us(ROWS, WIDTH, 50_257)
    assert actions_in(plan(trace, tmp_path)) == ["pad_dimensions"]
    assert list(trace.findings(tmp_path)) == ["misaligned_gemm"]


def convolution(image=IMAGE, weight=(128, 64, 3, 3), converting=2000):
    def convolve(loop):
        with loop.in_op("aten::cudnn_convolution", dims=[image, list(weight)]):
            if converting:
                loop.launch(None, "cudnn::nchwToNhwcKernel", converting)
            loop.launch(None, "sm80_xmma_fprop_bf16", 1002)

    return convolve


BATCH_NORM = Op("aten::native_batch_norm", [IMAGE], 1002, "batch_norm_collect_statistics_kernel<BFloat16>")


def test_channels_last_drops_the_conversions_and_changes_the_kernels(tmp_path):
    trace = net(convolution(), BATCH_NORM)
    assert gpu_after(trace, tmp_path, "channels_last") == approx(802 + 502)
    assert "memory_format=torch.channels_last" in trace.findings(tmp_path)["channels_last"]["fix"]


def test_group_norm_makes_channels_last_a_loss(tmp_path):
    trace = net(convolution(converting=500), Op("aten::native_group_norm", [IMAGE], 1000, "RowwiseMomentsCUDAKernel"))
    assert gpu_after(trace, tmp_path, "channels_last") == approx(802 + 1000 + 1900)
    assert "channels_last" not in trace.findings(tmp_path)


@pytest.mark.parametrize("image", [[16, 64, 3000], [16, 64, 1, 3000]])
def test_a_convolution_in_one_dimension_has_no_other_layout(tmp_path, image):
    assert "channels_last" not in net(convolution(image)).findings(tmp_path)


@pytest.mark.parametrize(
    ("weight", "left"),
    [((128, 64, 3, 3), 802), ((128, 16, 3, 3), 3002), ((32, 64, 3, 3), 3002), ((64, 64, 3, 3), 3002)],
    ids=["plain", "grouped", "narrowing", "few channels"],
)
def test_the_compiler_chooses_the_layout_as_inductor_does(tmp_path, weight, left):
    trace = net(convolution(weight=weight))
    assert gpu_after(trace, tmp_path, "compile") == approx(left)
    assert gpu_after(trace, tmp_path, "compile", "channels_last") == approx(802)


SMALL = product(8, 8, 8, 5, backward=1)


def host_bound(*more, **options):
    return net(*[SMALL] * 100, *more, *[SMALL] * 100, host=30, **options)


def test_a_graph_leaves_the_kernels(tmp_path):
    (row,) = plan(host_bound(), tmp_path)
    assert row["action"] == "cuda_graphs" and "torch.cuda.graph and capturable=True" in row["fix"]
    assert row["step_us"] == approx(400 * (5 + 0.4 * 1.3) + 100, rel=0.01)  # with 40% of the usual gap
    assert "shapes must stay fixed" in row["risk"]


def test_under_the_trainer_graphs_come_from_the_compiler(tmp_path):
    trace = host_bound(frameworks=["trainer"])
    (row,) = plan(trace, tmp_path)
    assert row["fix"].startswith('Set torch_compile_mode="reduce-overhead"') and "compiling" in row["risk"]
    assert "compiled too" in trace.load(tmp_path).whatif(apply="cuda_graphs").table("changes")["effect"][0]


def test_graphs_follow_compiling_in_a_plan_that_has_both(tmp_path):
    first, second = plan(host_bound(*[POINTWISE] * 30), tmp_path)
    assert (first["action"], second["action"]) == ("compile", "cuda_graphs")
    assert second["fix"].startswith('Pass mode="reduce-overhead" to torch.compile')


def test_a_branch_in_the_model_rules_out_one_graph_and_costs_time(tmp_path):
    def layer_drop(loop):
        loop.during("aten::is_nonzero", 2, "cpu_op")

    whole, split = (plan(host_bound(*[layer_drop] * count), tmp_path)[-1] for count in (0, 3))
    assert "3 branches a step" in split["fix"] and "torch.cuda.graph" not in split["fix"]
    assert split["step_us"] > 1.5 * whole["step_us"]


def test_sizes_from_the_data_rule_out_compiling_and_graphs(tmp_path):
    trace = host_bound(*[lambda loop: loop.item("aten::nonzero")] * 20, POINTWISE, POINTWISE)
    rows, obstacle = plan(trace, tmp_path), "in 20 syncs a step (aten::nonzero)"
    assert not {"compile", "cuda_graphs"} & set(actions_in(rows))
    assert "CUDA graphs are ruled out" in rows[-1]["obstacles"] and obstacle in rows[-1]["obstacles"]
    after = trace.load(tmp_path).whatif(apply="cuda_graphs")
    assert after.summary["change"] == approx(0, abs=1e-6) and obstacle in after.warnings[0]["message"]


def test_no_action_comes_twice_under_two_names(tmp_path):
    """The norm is far from its limit, and its remedy is to compile, as that of the chain is."""
    norm = Op("aten::native_layer_norm", [[ROWS, WIDTH]], 5000, "vectorized_layer_norm_kernel")
    trace = net(GEMM, *[POINTWISE] * 6, GEMM, norm, GEMM)
    assert {"slow_op", "elementwise_chain"} <= trace.findings(tmp_path).keys()
    assert actions_in(plan(trace, tmp_path)) == ["compile"]
    assert trace.load(tmp_path).whatif(apply="compile").table("plan").is_empty()


def test_compiling_leaves_the_time_of_a_known_cause(tmp_path):
    lengths = iter(range(400, 410))

    def plan_a_shape(loop):
        loop.launch("aten::_fft_r2c", "fft_kernel", 10, 60_000, dims=[[8, next(lengths)]])

    result = Loop().steps(before=plan_a_shape).load(tmp_path)
    assert "shape_plans" in result.table("findings")["code"]
    assert result.whatif(apply="compile").summary["change"] > -0.03


def test_graphs_get_no_credit_for_what_the_compiler_fuses(tmp_path):
    """The GPU is the limit, and under the Trainer a graph can only come with compiling."""
    trace = net(GEMM, *[POINTWISE] * 6, GEMM, frameworks=["trainer"])
    assert actions_in(plan(trace, tmp_path)) == ["compile"] and "launch_bound" not in trace.findings(tmp_path)


def test_reads_that_can_go_come_before_the_graph_that_they_prevent(tmp_path):
    trace = host_bound(*[lambda loop: loop.item()] * 20)
    first, second = plan(trace, tmp_path)
    assert (first["action"], first["pays_with"], second["action"]) == ("remove_syncs", "launch_bound", "cuda_graphs")
    assert "20 syncs a step (aten::item) have to go first" in trace.findings(tmp_path)["launch_bound"]["fix"]


def test_the_syncs_that_a_model_is_built_on_are_not_promised_away(tmp_path):
    def wait(op):
        return lambda loop: (loop.gemms(1), loop.item(op), loop.pause(900))

    found = net(*[wait("aten::nonzero")] * 20, *[wait("aten::item")] * 5).findings(tmp_path)["sync"]
    assert "5 times a step" in found["evidence"] and found["saving_us"] == approx(5 * 900, rel=0.25)


def test_a_job_that_accumulates_gradients_gets_no_graph(tmp_path):
    trace = host_bound(passes=2)
    assert "cuda_graphs" not in actions_in(plan(trace, tmp_path))
    assert "accumulates gradients" in trace.load(tmp_path).whatif(apply="cuda_graphs").warnings[0]["message"]
