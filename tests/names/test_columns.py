"""What names say, as columns."""

import pytest

from analyze.model import vocabulary
from analyze.names.interpret import interpret
from analyze.names.patterns import data_file, finder
from analyze.names.purposes import purpose_of
from analyze.read.reader import read_trace
from tests.builders import TraceBuilder, by


def column_by_name(tmp_path, table, column, names, cat):
    trace = TraceBuilder()
    trace.op("aten::mm", 0, 1)
    for name in names:
        trace.event(cat, name, 0, 1)
    named = interpret(read_trace(trace.write(tmp_path / "trace.json")))
    return dict(getattr(named, table).select(named.name(), column).rows())


@pytest.mark.parametrize(
    ("table", "cat", "column", "expected"),
    [
        (
            "calls",
            "cuda_runtime",
            "kind",
            {
                "cudaLaunchKernelExC": "kernel_launch",
                "hipExtModuleLaunchKernel": "kernel_launch",
                "cudaLaunchCooperativeKernelMultiDevice": "multi_device_launch",
                "hipGraphLaunch": "graph_launch",
                "hipMemcpyWithStream": "blocking_copy",
                "cudaMemcpyAsync": "other_launch",
                "cudaHostAlloc": "allocate",
                "cuMemUnmap": "free",
                "cudaMallocAsync": None,
                "cudaDeviceSynchronize": "device_sync",
                "cudaEventSynchronize": "event_sync",
                "cudaStreamSynchronize": "sync",
                "cudaStreamWaitEvent": "stream_wait",
                "cudaEventRecordWithFlags": "event_record",
                "cudaGraphInstantiateWithFlags": "load",
            },
        ),
        (
            "ranges",
            "user_annotation",
            "kind",
            {
                "ProfilerStep#12": "step",
                "module/mlp/layers.0.mlp": "module",
                "Optimizer.step#AdamW.step": "optimizer_step",
                "Optimizer.zero_grad#AdamW.zero_grad": "optimizer",
                "gloo:all_reduce": "collective",
                "my ProfilerStep#1": None,
            },
        ),
        (
            "gpu",
            "gpu_memcpy",
            "direction",
            {
                "Memcpy HtoD (Pinned -> Device)": "host_to_device",
                "CopyHostToDevice": "host_to_device",
                "Memcpy DtoH (Device -> Pageable)": "device_to_host",
                "Memcpy PtoP (Device -> Device)": "peer",
                "Memcpy DtoD (Device -> Device)": "within_device",
            },
        ),
        ("gpu", "kernel", "direction", {"HtoD_staging_kernel": None}),
        (
            "gpu",
            "kernel",
            "precision",
            {
                "sm80_xmma_gemm_f32f32_tf32f32_f32": "tf32",
                "cutlass_80_tensorop_s1688gemm_64x64": "tf32",
                "ampere_sgemm_128x64": "fp32",
                "mystery": None,
            },
        ),
    ],
)
def test_columns(tmp_path, table, cat, column, expected):
    assert column_by_name(tmp_path, table, column, expected, cat) == expected


@pytest.mark.parametrize(
    ("work_class", "op", "outer_op", "kernel", "purpose"),
    [
        ("elementwise", "aten::mish", "aten::mish", "elementwise", "activation"),
        ("elementwise", "aten::clamp", "aten::relu6", "clamp", "activation"),
        ("elementwise", "aten::clamp", "aten::clamp", "elementwise<launch_clamp_scalar>", None),
        ("elementwise", None, None, "elementwise<launch_clamp_scalar>", "activation"),
        ("gemm", "aten::mm", "aten::linear", "gemm_relu", "gemm"),
        ("gemm", None, None, "sgemm", "gemm_by_name"),
        ("reduction", "aten::_log_softmax", "aten::log_softmax", "softmax_warp_forward", "log_softmax"),
        ("indexing", None, None, "topkGatingSoftmax", "routing"),
        ("indexing", "aten::index_select", "aten::embedding", "indexSelect", "embedding"),
        ("elementwise", "_C::rotary_embedding", "_C::rotary_embedding", "rotary_embedding_kernel", None),
        ("elementwise", "aten::add", "aten::add", "elementwise<CUDAFunctorOnSelf_add>", None),
    ],
)
def test_purposes(work_class, op, outer_op, kernel, purpose):
    assert purpose_of(work_class, op, outer_op, kernel) == purpose


def test_the_data_files_and_the_code_know_the_same_labels():
    host, gpu, collectives = map(data_file, ("host", "gpu", "collectives"))
    assert {rule["purpose"] for rule in data_file("purposes")["rule"]} == set(vocabulary.PURPOSES)
    assert set(host["call"]["kind"]) == set(vocabulary.CALL_KINDS)
    assert set(host["range"]["kind"]) == set(vocabulary.RANGE_KINDS)
    assert set(host["overhead"]["kind"]) == set(vocabulary.OVERHEAD_KINDS)
    assert set(host["sync"]["kind"]) == set(vocabulary.SYNC_KINDS)
    assert set(gpu["full_name"]["direction"]) == set(vocabulary.COPY_DIRECTIONS)
    assert set(collectives["collective_kind"]) == set(vocabulary.COLLECTIVE_KINDS)
    assert set(collectives["operation"]) == set(vocabulary.OPERATIONS)
    assert set(collectives["role_of_group"]) == {*vocabulary.GROUP_ROLES, "context", "other"}


@pytest.mark.parametrize("name", ["Memcpy HtoD (Pinned -> Device)", "CopyHostToDevice"])
def test_the_verdict_and_the_roofline_agree_on_what_an_upload_is(tmp_path, name):
    trace = TraceBuilder()
    trace.op("aten::copy_", 0, 5, dims=[[1000], [1000]])
    trace.kernel(name, 2, 100, launch=1, cat="gpu_memcpy")
    result = trace.load(tmp_path)
    assert (result.summary["bound"], by(result, "roofline", "op", "moved_bytes")) == ("input", {})


@pytest.mark.parametrize("kernel", ["flash_bwd_kernel", "bn_bw_1C11_kernel", "GammaBetaKernel"])
def test_any_backward_kernel_shows_training(tmp_path, kernel):
    trace = TraceBuilder()
    trace.kernel(kernel, 0, 5)
    assert trace.load(tmp_path, params=10, tokens_per_step=100).summary["model_flops"] == 6 * 10 * 100


@pytest.mark.parametrize(
    ("pattern", "found", "not_found"),
    [
        ("(?i)RenormProb", "top_p_renormPROB", "renorm_prob"),
        ("(?i)(?<![a-z])rope", "apply_RoPE", "Property"),
        ("(?i)gemm|(?-i:Adam)", "FusedAdam", "hadamard"),
        (r"(?i)gemm\D", "GEMM_2", "GEMM2"),
        ("Pageable", "Memcpy (Pageable)", "pageable"),
        (["(?i:sgd)", "Lamb"], "SGD", "lambda"),
    ],
)
def test_a_pattern_minds_case_unless_it_says_otherwise(pattern, found, not_found):
    assert (finder(pattern)(found), finder(pattern)(not_found)) == (True, False)
