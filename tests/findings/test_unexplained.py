"""Whatever holds much of the step gets a finding that says what it is and where, with no rule for that op."""

import random

import pytest
from pytest import approx

from tests.builders import TraceBuilder, by
from tests.findings.loop import Loop

MATRIX = [16384, 1024]
MATRIX_US = 16384 * 1024 * 4 / 1555e3  # 43 µs to read or write it in fp32, at the A100's bandwidth
LINE = "train.py:84 in main"


def at_line(work):
    def placed(trace):
        with trace.line(84):
            work(trace)

    return placed


def slow_op(trace):
    trace.launch("some_library::warp", gpu=6000, dims=[MATRIX], dtype="float")


def heavy_op(trace):
    trace.launch("aten::repeat", gpu=4000, dims=[[40, *MATRIX]], dtype="float")


def cpu_work(trace):
    trace.op("aten::triu", trace.now, 20_000, dims=[[4096, 4096]], dtype="float")
    trace.pause(20_000)
    trace.copy("HtoD", 64 << 20, 10_000)


def host_pause(trace):
    trace.pause(20_000)


def python_loop(trace):
    for _ in range(100):
        trace.launch("aten::eq", gpu=3, host=50)
        trace.launch("aten::sum", gpu=3, host=50)


def garbage_collection(trace):
    with trace.inside("call/gc.collect"):
        trace.during("Python GC", 30_000, "overhead")


# What its text must name, and the least and the most that a fix can save.
PLANTED = {
    slow_op: (["some_library::warp", "fp32[16384,1024]"], 6000 - 4 * MATRIX_US, 6000 - 2 * MATRIX_US),
    heavy_op: (["aten::repeat", "fp32[40,16384,1024]"], 1000, 4000),
    cpu_work: (["aten::triu on fp32[4096,4096]"], 29_500, 30_100),
    host_pause: (["20.0 ms"], 19_900, 20_100),
    python_loop: (["2 ops repeats 100 times"], 9000, 10_000),
    garbage_collection: (["gc.collect()"], 29_900, 30_100),
}


@pytest.mark.parametrize("plant", PLANTED, ids=lambda plant: plant.__name__)
def test_it_is_named_first_with_its_line(tmp_path, plant):
    findings, (named, least, most) = Loop(cpu_cores=8).steps(before=at_line(plant)).findings(tmp_path), PLANTED[plant]
    first = next(iter(findings.values()))
    assert (first["code"], first["line"]) == (plant.__name__, LINE)
    assert all(text in f"{first['title']} {first['evidence']}" for text in [*named, LINE])
    assert least < first["saving_us"] < most
    assert first["evidence_table"] and len(findings) == 1


def test_an_op_near_its_limit_or_a_small_one_is_left_alone(tmp_path):
    def work(trace):
        trace.launch("aten::cumsum", gpu=1000, dims=[[8, *MATRIX]], dtype="float")  # 690 µs at the bandwidth
        trace.launch("aten::sort", gpu=400, dims=[[64]], dtype="float")

    assert not Loop().steps(before=work).findings(tmp_path)


def test_a_large_output_is_inferred_from_the_op_that_reads_it(tmp_path):
    def work(trace):
        trace.launch("aten::index_select", gpu=1000, dims=[[1000, 1024]], dtype="float")
        trace.launch("aten::sum", gpu=900, dims=[[20, *MATRIX]], dtype="float")

    assert "slow_op" not in Loop().steps(before=work).findings(tmp_path)


def test_a_slow_op_gets_the_remedy_for_its_kernel(tmp_path):
    def scan(trace):
        trace.launch("aten::cumsum", "tensor_kernel_scan_outer_dim", 6000, dims=[MATRIX], dtype="float")

    assert "Move that dimension last" in Loop().steps(before=scan).findings(tmp_path)["slow_op"]["fix"]


def test_an_op_that_iterates_owns_its_launches(tmp_path):
    def decompose(trace):
        with trace.in_op("aten::_linalg_svd", dims=[[64, 64]], dtype="float"):
            for _ in range(1000):
                trace.launch(None, "gesvdbj_batch", gpu=4, host=10)

    findings = Loop().steps(before=decompose).findings(tmp_path)
    assert next(iter(findings)) == "slow_op" and 9000 < findings["slow_op"]["saving_us"] < 10_000


def test_without_shapes_a_large_op_is_named_with_no_saving(tmp_path):
    trace = TraceBuilder()
    trace.run("some_library::warp", gpu=6000)
    trace.run("aten::mm", "gemm_bf16", gpu=4000)
    (row,) = trace.load(tmp_path).table("findings").rows(named=True)
    assert (row["code"], row["op"], row["saving_us"]) == ("heavy_op", "some_library::warp", None)


def slow_kernels():
    """Each GEMM takes 2.4 times the 983 µs that it would at 70% of the peak."""
    return Loop().steps(gpu=2400)


def test_a_plan_is_not_empty_while_the_job_is_far_from_its_limit(tmp_path):
    assert by(slow_kernels().load(tmp_path), "plan", "code", "step_us") == {
        "slow_kernels": approx(8 * 985 + 100, rel=0.01)
    }


def test_the_last_resort_yields_to_any_other_fix(tmp_path):
    assert list(Loop(cpu_cores=8).steps(gpu=2400, before=host_pause).findings(tmp_path)) == ["host_pause"]


def test_an_empty_plan_says_how_near_the_limit_is(tmp_path):
    result = Loop().steps().load(tmp_path)
    assert result.table("plan").is_empty()
    assert result.summary["limit_step_us"] == approx(8 * 985 + 100, rel=0.002)
    assert "about 7.98 ms, which is 98." in result._repr_markdown_()


def cpu_optimizer(ops=("aten::lerp_", "aten::mul_", "aten::sqrt", "aten::addcdiv_"), **settings):
    trace = Loop(**settings)
    for _ in range(3):
        with trace.one_step():
            trace.train()
            trace.sync("cudaDeviceSynchronize")
            with trace.inside("Optimizer.step#AdamW.step"):
                for op in ops:
                    trace.during(op, 10_000, "cpu_op")
                trace.pause(0 if ops else 40_000)
    return trace


def test_an_update_on_the_cpu_is_the_optimizers(tmp_path):
    findings = cpu_optimizer().findings(tmp_path)
    assert list(findings) == ["cpu_optimizer"] and findings["cpu_optimizer"]["saving_us"] == approx(40_000, rel=0.01)
    assert "fused=True" in findings["cpu_optimizer"]["fix"]


def test_deepspeeds_update_shows_no_op_and_gets_its_setting(tmp_path):
    fix = cpu_optimizer((), frameworks=["deepspeed"]).findings(tmp_path)["cpu_optimizer"]["fix"]
    assert "offload_optimizer" in fix and "fused" not in fix


def test_an_automatic_collection_has_no_line_and_another_remedy(tmp_path):
    trace = Loop(cpu_cores=8).steps(before=at_line(lambda trace: trace.during("Python GC", 30_000, "overhead")))
    found = trace.findings(tmp_path)["garbage_collection"]
    assert (found["line"], "gc.freeze()" in found["fix"]) == (None, True)
    assert by(trace.load(tmp_path), "idle", "cause", "idle_us")["garbage_collection"] == approx(90_000, rel=0.001)


def test_ops_of_the_thread_that_pins_batches_are_not_the_steps(tmp_path):
    trace = Loop().steps(before=lambda trace: trace.op("aten::_pin_memory", trace.now, 7000, tid=9))
    assert not trace.findings(tmp_path)


def test_a_short_pause_does_not_take_the_blame_for_a_long_download(tmp_path):
    def fetch(trace):
        trace.copy("DtoH", 1 << 30, 100_000)
        trace.pause(6000)
        trace.copy("HtoD", 1 << 20, 100)

    assert next(iter(Loop().steps(after=fetch).findings(tmp_path))) == "pageable_copy"


def test_many_short_silences_add_up_to_a_finding(tmp_path):
    def work(trace):
        for _ in range(10):
            trace.pause(1000)
            trace.launch("aten::add")

    found = Loop().steps(before=at_line(work)).findings(tmp_path)["host_pause"]
    assert (found["line"], found["saving_us"]) == (LINE, approx(10_000, rel=0.01))


def test_with_stacks_a_pause_names_the_call_and_the_users_function(tmp_path):
    def log(trace):
        with (
            trace.inside("train.py(20): log", "python_function"),
            trace.inside("json/__init__.py(120): dump", "python_function"),
        ):
            for name in ("a", "b", "c"):
                trace.during(f"json/encoder.py(9): {name}", 7000, "python_function")

    found = Loop().steps(before=log).findings(tmp_path)["host_pause"]
    assert "json/__init__.py(120): dump" in found["evidence"] and "ecord" not in found["fix"]
    assert found["line"] == "train.py in log (defined at line 20)"


def test_a_job_on_the_cpu_is_told_of_its_python_and_not_of_its_ops(tmp_path):
    trace = Loop(device=None)
    for step in range(3):
        with trace.inside(f"ProfilerStep#{step}"):
            trace.during("aten::mm", 30_000, "cpu_op")
            at_line(host_pause)(trace)
    found = trace.findings(tmp_path)["host_pause"]
    assert (found["line"], found["saving_us"]) == (LINE, approx(20_000, rel=0.01))


@pytest.mark.parametrize(("frame", "remedy"), [("<built-in function collect>", "Remove"), ("Python GC", "gc.freeze")])
def test_stacks_tell_a_call_from_an_automatic_collection(tmp_path, frame, remedy):
    trace = Loop().steps(before=lambda trace: trace.during(frame, 30_000, "python_function"))
    assert remedy in trace.findings(tmp_path)["garbage_collection"]["fix"]


@pytest.mark.parametrize(("op", "is_loop"), [("aten::flip", True), ("aten::mm", False)])
def test_a_line_that_runs_a_few_ops_in_any_order_loops_unless_it_calls_a_model(tmp_path, op, is_loop):
    chance = random.Random(0)

    def augment(trace):
        for _ in range(200):
            name = chance.choice(["aten::mul", "aten::clamp", op])
            trace.launch(name, "gemm_bf16" if name == "aten::mm" else "some_kernel", gpu=3, host=50)

    found = Loop().steps(before=at_line(augment)).findings(tmp_path)
    assert ("python_loop" in found) == is_loop
    assert not is_loop or "an order that varies" in found["python_loop"]["evidence"]


@pytest.mark.parametrize(("outer", "is_loop"), [("aten::to", True), ("ddp.reducer::copy_bucket_to_grad", False)])
def test_a_librarys_own_loop_is_no_python_loop(tmp_path, outer, is_loop):
    trace = Loop()
    for _ in range(3):
        with trace.one_step():
            trace.train()
            for _ in range(200):
                with trace.in_op(outer):
                    trace.launch("aten::copy_", gpu=3, host=100)
            trace.update()
    assert ("python_loop" in trace.findings(tmp_path)) == is_loop


def test_a_slow_op_is_one_cause_with_its_backward(tmp_path):
    def loss(trace):
        trace.launch("aten::_log_softmax", "cunn_SpatialSoftMaxForward", 6000, dims=[MATRIX], dtype="float")
        trace.launch("aten::_log_softmax_backward_data", "cunn_SpatialSoftMaxBackward", 3000, dims=[MATRIX] * 2)

    found = Loop().steps(before=loss).findings(tmp_path)["slow_op"]
    assert found["saving_us"] == approx(9000 - 3.5 * MATRIX_US / 0.8, rel=0.01)
    assert "With its backward" in found["evidence"] and "Keep that dimension last" in found["fix"]


@pytest.mark.parametrize(("host_us", "remedy"), [(1000, "compute there"), (0, "Download less")])
def test_a_download_for_work_on_the_cpu_is_told_to_stay_on_the_gpu(tmp_path, host_us, remedy):
    def average(trace):
        trace.copy("DtoH", 64 << 20, 20_000)
        trace.during("aten::lerp_", host_us, "cpu_op")

    assert remedy in Loop().steps(after=average).findings(tmp_path)["pageable_copy"]["fix"]


def test_notable_work_on_the_cpu_owns_the_longer_download_that_feeds_it(tmp_path):
    def accuracy(trace):
        trace.copy("DtoH", 64 << 20, 20_000)
        trace.during("aten::argmax", 6000, "cpu_op")

    result = Loop().steps(after=accuracy).load(tmp_path)
    assert by(result, "findings", "code", "saving_us") == {"cpu_work": approx(26_000, rel=0.01)}
    assert "copies to or from the host" in result.summary["verdict"]


def test_a_loop_of_reads_is_told_to_stop_reading(tmp_path):
    trace = Loop().steps(before=lambda trace: [(trace.item(), trace.dispatch(100)) for _ in range(100)])
    assert "printing or formatting" in trace.findings(tmp_path)["python_loop"]["fix"]


def test_a_trace_without_ops_does_not_say_that_a_pause_is_outside_them(tmp_path):
    trace = Loop().steps(after=lambda loop: loop.pause(20_000))
    assert "outside torch's ops" in trace.findings(tmp_path)["host_pause"]["title"]
    trace.events = [event for event in trace.events if event["cat"] != "cpu_op"]
    assert trace.findings(tmp_path)["host_pause"]["title"] == "The host pauses"


def test_a_pause_after_a_download_owns_its_sync(tmp_path):
    trace = Loop(cpu_cores=8).steps(4, after=lambda t: (t.copy("DtoH", 1 << 20, 100), t.pause(20_000)), only_in=[1])
    assert list(trace.findings(tmp_path)) == ["host_pause"]


def test_layers_without_modules_are_not_taken_for_a_loop(tmp_path):
    def mlp(trace):
        for _ in range(50):
            trace.launch("aten::mm", "gemm_bf16", host=100)
            trace.launch("aten::relu", host=100)

    assert "python_loop" not in Loop().steps(before=mlp).findings(tmp_path)


class BlockingLoop(Loop):
    def launch(self, op, kernel="some_kernel", gpu=5, host=2, **op_args):
        """400 µs of Python, and then a call that lasts until its kernel is done."""
        self.op(op, self.now, 400 + gpu + 2, **op_args)
        self.kernel(kernel, self.now + 401, gpu, correlation=self.call("cudaLaunchKernel", self.now + 400, gpu + 1.5))
        self.now = self.gpu_free = self.now + 400 + gpu + 2


def test_blocking_launches_are_shown_by_their_length(tmp_path):
    first = next(iter(BlockingLoop().steps().findings(tmp_path).values()))
    assert (first["code"], "CUDA_LAUNCH_BLOCKING" in first["fix"]) == ("launch_blocking", True)
    # All but the first launch of a step are then hidden behind the kernel before.
    assert first["saving_us"] == approx(8 * 400, rel=0.02)
    assert "launch_blocking" not in Loop().steps(host=400).findings(tmp_path)
