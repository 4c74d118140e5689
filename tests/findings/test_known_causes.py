"""Each cause of names/causes.toml, planted as its library shows it: it is named, and owns its symptoms."""

import pytest
from pytest import approx

from analyze.analysis.findings.finding import findings_of
from analyze.known.catalogue import known_causes, remedies, remedy_for
from analyze.model.options import Options
from analyze.names.patterns import data_file
from analyze.run.pipeline import TraceSource
from tests.findings.loop import Loop

SYMPTOMS = {"sync", "allocator", "host_pause", "pageable_copy", "small_collectives", "slow_op", "cpu_work"}
IMAGE = [16, 64, 56, 56]


class CheckedLoop(Loop):
    def after_node(self):
        with self.in_op("aten::isnan"):
            self.launch("aten::ne", gpu=200)
        with self.in_op("aten::_is_any_true"):
            self.launch("aten::any", gpu=200)
        self.item()


def anomaly_mode():
    return CheckedLoop().steps()


def searching(trace, size):
    with trace.in_op("aten::cudnn_convolution", dims=[[16, 64, size, size], [64, 64, 3, 3]]):
        for _ in range(10):
            trace.pause(6000)
            trace.launch(None, "fprop", gpu=100)
            trace.sync("cudaEventSynchronize")
        trace.during("cudaFree", 500, "cuda_runtime")


def cudnn_autotune():
    sizes = iter(range(50, 60))
    return Loop().steps(before=lambda trace: searching(trace, next(sizes)))


def planning(trace, length, op="aten::_cudnn_attention_forward"):
    for host in (60_000, 100):  # the second layer finds the plan
        trace.launch(op, "cudnn_generated_sdpa", 50, host, dims=[[4, 32, length, 64]] * 3)


def shape_plans():
    lengths = iter(range(400, 410))
    return Loop().steps(before=lambda trace: planning(trace, next(lengths)))


def deterministic_fill():
    def allocate(trace):
        for _ in range(10):
            with trace.in_op("aten::empty"):
                trace.launch("aten::fill_", "FillFunctor", gpu=100)

    return Loop().steps(before=allocate)


def index_backward():
    dims = [[8192, 1024], [16, 1024, 1024]]
    return Loop().steps(after=lambda t: t.launch("aten::_index_put_impl_", "indexing_backward_kernel", 8000, dims=dims))


def float64():
    return Loop().steps(before=lambda trace: trace.gemms(1, 11_000, "double", "gemm_f64f64"))


def ddp_buffers(around="DistributedDataParallel.forward"):
    def copy_back(trace):
        with trace.inside(around):
            trace.during("aten::unflatten_dense_tensors", 1000, "cpu_op")
            for _ in range(100):
                trace.launch("aten::copy_", "direct_copy_kernel", 2, host=30)
            trace.launch("aten::relu")
            trace.launch("aten::copy_", "direct_copy_kernel", 2)

    return Loop().steps(before=copy_back)


def sync_batchnorm():
    def norms(trace):
        for _ in range(40):
            with trace.in_op("SyncBatchNorm"):
                trace.launch("c10d::_allgather_base_", "ncclDevKernel_AllGather_RING_LL", 70)
                trace.item("aten::index")
                trace.pause(100)

    return Loop().steps(before=norms)


def grouped_mm_fallback(dtype="float"):
    def experts(trace):
        with trace.in_op("aten::_grouped_mm", dims=[[4096, 1024], [8, 1024, 1024]], dtype=dtype):
            trace.copy("DtoH", 32, 2)
            trace.pause(500)
            trace.gemms(8, 500, dtype, "sgemm" if dtype == "float" else "gemm_bf16", [[512, 1024], [1024, 1024]])

    return Loop().steps(before=experts)


def grad_scaler(is_fused=False):
    trace = Loop()
    for _ in range(3):
        with trace.one_step():
            trace.train()
            trace.launch("aten::_amp_foreach_non_finite_check_and_unscale_")
            if not is_fused:
                trace.item()
            trace.dispatch(2000)
            trace.update()
            if is_fused:
                trace.item()
                trace.dispatch(2000)
                trace.launch("aten::add")
    return trace


def sparse_coalesce():
    def sort(trace):
        with trace.in_op("aten::_coalesce"):
            trace.launch(None, "DeviceRadixSortOnesweepKernel", 3000)
            trace.sync()

    return Loop().steps(before=sort)


def distribution_checks():
    def sample(trace):
        trace.gemms(1)
        trace.launch("aten::_is_all_true")
        trace.item("aten::is_nonzero")
        trace.dispatch(900)

    return Loop().steps(before=lambda trace: [sample(trace) for _ in range(4)])


def slice_backward():
    return Loop().steps(after=lambda t: [t.launch("aten::select_backward", "FillFunctor", 100) for _ in range(64)])


def deep_ep():
    def dispatch(trace):
        with trace.in_op("FusedDispatch"):
            trace.launch(None, "deep_ep::intranode::notify_dispatch")
            trace.pause(7000)

    return Loop().steps(before=dispatch)


def data_parallel():
    return Loop().steps(before=lambda trace: trace.during("DataParallel.forward", 400))


# What the advice names, and the time that the fault adds to a step. A fix saves all or most of that.
PLANTED = {
    anomaly_mode: ("set_detect_anomaly", 4 * 400),
    cudnn_autotune: ("cudnn.benchmark = False", 10 * 6100 + 500),
    shape_plans: ("pad_to_multiple_of", 60_100),
    deterministic_fill: ("fill_uninitialized_memory", 10 * 100),
    index_backward: ("F.embedding", 8000),
    float64: (".float()", 11_000),
    ddp_buffers: ("forward_sync_buffers=False", 1000 + 100 * 30),
    sync_batchnorm: ("plain BatchNorm", 40 * 170),
    grouped_mm_fallback: ("bfloat16", 4500),
    grad_scaler: ("fused=True", 2000),
    sparse_coalesce: ("to_sparse_csr", 3000),
    distribution_checks: ("validate_args=False", 4 * 900),
    slice_backward: ("unbind", 6400),
    deep_ep: ("analyze ranks", None),
    data_parallel: ("DistributedDataParallel", None),
}


def test_every_known_cause_is_planted_and_has_a_source():
    assert {cause.code for cause in known_causes()} == {plant.__name__ for plant in PLANTED}
    entries = [*known_causes(), *(one for finding in data_file("remedies") for one in remedies(finding))]
    assert all(entry.source for entry in entries)


@pytest.mark.parametrize("plant", PLANTED, ids=lambda plant: plant.__name__)
def test_it_is_named_first_and_owns_its_symptoms(tmp_path, plant):
    findings, (remedy, added_us) = plant().findings(tmp_path), PLANTED[plant]
    first = next(iter(findings.values()))
    assert (first["code"], remedy in first["fix"]) == (plant.__name__, True)
    assert not findings.keys() & SYMPTOMS
    assert first["evidence_table"]
    assert first["saving_us"] is None if added_us is None else 0.65 * added_us < first["saving_us"] < 1.03 * added_us


def test_a_sound_loop_has_none(tmp_path):
    path = Loop().steps().write(tmp_path / "trace.json")
    found = findings_of(TraceSource(path, Options(), use_cache=False).scope())
    assert not found.keys() & {cause.code for cause in known_causes()}


def test_a_sync_outside_the_cause_still_gets_its_own_advice(tmp_path):
    def log(trace):
        trace.item()
        trace.pause(3000)
        trace.launch("aten::add")

    findings = CheckedLoop().steps(after=lambda trace: (trace.gemms(), log(trace))).findings(tmp_path)
    assert "1 time a step" in findings["sync"]["evidence"]
    assert "4 syncs" in findings["anomaly_mode"]["evidence"]


def test_only_the_copies_of_ddps_own_buffers_are_its(tmp_path):
    assert "100 launches" in ddp_buffers().findings(tmp_path)["ddp_buffers"]["evidence"]
    assert "ddp_buffers" not in ddp_buffers("reduce_gradients").findings(tmp_path)


def test_a_read_after_a_fused_update_is_not_the_scalers(tmp_path):
    assert "grad_scaler" not in grad_scaler(is_fused=True).findings(tmp_path)


def test_a_setting_that_capture_saw_is_enough(tmp_path):
    """With check_nan=False, anomaly mode runs no op of its own."""
    assert "anomaly_mode" in Loop(anomaly_mode=True).steps().findings(tmp_path)
    assert "anomaly_mode" not in Loop(anomaly_mode=False).steps().findings(tmp_path)


def test_the_first_entry_that_holds_gives_the_remedy(tmp_path):
    fix = grouped_mm_fallback("c10::BFloat16").findings(tmp_path)["grouped_mm_fallback"]["fix"]
    assert "only on some GPUs" in fix and "Cast" not in fix


def test_plans_of_other_libraries_do_not_blame_attention(tmp_path):
    lengths = iter(range(400, 410))
    found = (
        Loop().steps(before=lambda t: planning(t, next(lengths), "aten::_fft_r2c")).findings(tmp_path)["shape_plans"]
    )
    assert "enable_cudnn_sdp" not in found["fix"] and found["saving_us"] == approx(60_000, rel=0.06)


def test_an_op_that_is_always_slow_on_the_host_is_not_planning(tmp_path):
    def recur(trace):
        trace.launch("aten::_cudnn_rnn", "RNN_blockPersist", host=6000, dims=[[128, 64, 512]])

    assert not Loop().steps(before=recur).findings(tmp_path).keys() & {"shape_plans", "warmup"}


def test_a_switch_goes_before_the_graph_that_would_hide_it(tmp_path):
    result = CheckedLoop().steps(host=1500).load(tmp_path)
    savings = dict(result.table("findings").select("code", "saving_unprofiled_us").rows())
    assert "launch_bound" in savings or "host_pause" in savings
    assert result.table("plan")["code"][0] == "anomaly_mode"


@pytest.mark.parametrize("finding", data_file("remedies"))
def test_every_op_has_a_remedy(finding):
    assert remedy_for(finding, "some_library::unheard_of", "its_kernel") is remedies(finding)[-1]
