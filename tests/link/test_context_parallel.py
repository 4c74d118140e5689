"""A group that splits the sequence has no role, and gets no advice that is meant for another."""

import pytest

from tests.builders import TraceBuilder, by
from tests.serving.server import vllm

SHAPES = [[4096, 4096], [4096, 4096]]


def collective(trace, name, group, description="undefined", gpu=500):
    trace.run("record_param_comms", "ncclDevKernel", gpu=gpu)
    trace.events[-1]["args"] |= {"Collective name": name, "In msg nelems": 65536, "dtype": "Byte", "Group size": 4}
    trace.events[-1]["args"] |= {"Process Group Name": group, "Process Group Description": description}


def layers(before, after, description="undefined", count=4):
    """Group "cp" runs `before` and `after` attention, and group "tp" reduces the projection that follows."""
    trace = TraceBuilder()
    for _ in range(count):
        trace.run("aten::mm", "gemm_bf16", gpu=100, dims=SHAPES)
        collective(trace, before, "cp", description)
        trace.run("aten::_flash_attention_forward", "flash_fwd_kernel", gpu=100)
        collective(trace, after, "cp", description)
        trace.run("aten::mm", "gemm_bf16", gpu=100, dims=SHAPES)
        collective(trace, "allreduce", "tp", gpu=4)
    return trace


@pytest.mark.parametrize(
    ("description", "role"),
    [
        *((name, None) for name in ("dcp:device", "pcp:device", "attn_cp:device", "mesh_cp", "mesh_ulysses")),
        ("HIERARCHICAL_CONTEXT_PARALLEL_GROUP_L0", None),
        ("DYNAMIC_DP_CP_GROUP_4", None),
        ("DYNAMIC_TENSOR_DATA_CONTEXT_GROUP_4", None),
        ("EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP", None),
        ("EXPERT_GTP_WEIGHT_REMAT_GROUP", None),
        ("eplb:device", None),
        ("mesh_dp_shard_cp", "dp"),
        ("edp:device", "dp"),
        ("attention_tp:device", "tp"),
        ("moe_ep:device", "ep"),
    ],
)
def test_a_description_goes_before_a_use_that_looks_tensor_parallel(tmp_path, description, role):
    result = layers("allreduce", "allreduce", description).load(tmp_path)
    assert by(result, "groups", "process_group", "role") == {"cp": role, "tp": "tp"}


@pytest.mark.parametrize(
    ("before", "after"), [("_allgather_base", "_reduce_scatter_base"), ("all_to_all", "all_to_all"), ("send", "recv")]
)
def test_with_no_description_its_place_beside_attention_decides(tmp_path, before, after):
    trace = layers(before, after, count=20)
    trace.run("aten::_grouped_mm", "fused_moe_kernel")  # with experts, an all-to-all could be theirs
    result = trace.load(tmp_path)
    assert by(result, "groups", "process_group", "role") == {"cp": None, "tp": "tp"}
    assert not {"tensor_parallel", "pipeline_bubble", "small_collectives"} & set(result.table("findings")["code"])


def test_a_server_is_not_advised_to_lower_its_tensor_parallel_size(tmp_path):
    def fix(description):
        trace = layers("allreduce", "allreduce", description)
        trace.range(vllm(decoding=8), 0, trace.now)
        return by(trace.load(tmp_path), "findings", "code", "fix")["exposed_communication"]

    assert "--tensor-parallel-size" in fix("tp:device")
    assert "--tensor-parallel-size" not in fix("dcp:device")


def test_training_is_not_advised_to_bucket_it_like_gradients(tmp_path):
    def fixes(description):
        trace = layers("_allgather_base", "_reduce_scatter_base", description, count=20)
        with trace.inside("Optimizer.step#SGD.step"):
            trace.run("aten::add_")
        return " ".join(trace.load(tmp_path).table("findings")["fix"])

    for_gradients = ("no_sync()", "have FSDP wrap larger blocks")
    assert all(advice in fixes("mesh_dp") for advice in for_gradients)
    assert not any(advice in fixes("mesh_cp") for advice in (*for_gradients, "bucket"))
