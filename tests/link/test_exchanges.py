"""Every collective gets a name, a size and a group, from wherever the trace shows them."""

import pytest

from tests.builders import TraceBuilder, by

GROUPS = [
    {"pg_name": "0", "pg_desc": "default_pg", "backend_config": "cuda:nccl", "pg_size": 8, "ranks": list(range(8))},
    {"pg_name": "3", "pg_desc": "mesh_tp", "backend_config": "cuda:nccl", "pg_size": 2, "ranks": [4, 5]},
]


def job(groups=GROUPS):
    return TraceBuilder(distributedInfo={"backend": "nccl", "rank": 5, "world_size": 8, "pg_config": groups})


def record(name, elements, group="3", size=2, **more):
    sizes = {"In msg nelems": elements, "Out msg nelems": elements, "dtype": "BFloat16"}
    return {"Collective name": name, "Process Group Name": group, "Group size": size, **sizes, **more}


def collectives(result):
    return sorted(result.table("collectives").select("collective", "message_bytes", "process_group", "calls").rows())


def test_coalesced_sends_and_receives_share_one_kernel(tmp_path):
    trace = job()
    trace.event("cpu_op", "record_param_comms", 0, 5, **record("send", 1000, **{"Dst Rank": 4}))
    trace.event("cpu_op", "record_param_comms", 10, 5, **record("recv", 3000, **{"Src Rank": 4}))
    trace.range("nccl:coalesced", 20, 10)
    trace.kernel("ncclDevKernel_SendRecv", 30, 400, launch=22)
    result = trace.load(tmp_path)
    assert collectives(result) == [("recv", 6000, "3", 1), ("send", 2000, "3", 1)]
    assert result.table("groups").select("calls", "bytes", "exposed_us").rows() == [(2, 8000, 400)]


def test_an_all_to_all_that_runs_as_send_recv(tmp_path):
    trace = job()
    trace.event("cpu_op", "record_param_comms", 0, 20, **record("all_to_allv", 4000, "0", 8))
    trace.kernel("ncclDevKernel_SendRecv", 30, 400, launch=5)
    assert collectives(trace.load(tmp_path)) == [("all_to_allv", 8000, "0", 1)]


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("symm_mem::one_shot_all_reduce", "void one_shot_all_reduce_kernel<c10::BFloat16, 16>()"),
        ("_C_custom_ar::all_reduce", "void vllm::cross_device_reduce_1stage<__nv_bfloat16, 2>()"),
    ],
)
def test_an_all_reduce_that_is_not_nccls_takes_its_size_from_its_op(tmp_path, op, kernel):
    trace = job(GROUPS[1:])
    trace.run(op, kernel, dims=[[32, 128]])
    result = trace.load(tmp_path)
    assert collectives(result) == [("all_reduce", 8192, "3", 1)]
    assert result.table("groups").select("role", "members", "group_source").rows() == [("tp", "4,5", "inferred")]


@pytest.mark.parametrize(
    ("kernel", "role"),
    [
        ("void dpsk::ep::internode::dispatch<false, 8, false, 7, 8>(int4*)", "ep"),
        ("void dpsk::ep::internode::cached_notify<false>(int)", "ep"),
        ("void deep_ep::intranode::combine<__nv_bfloat16, 8, 768>(int)", "ep"),
        ("void deep_ep::intranode::notify_dispatch<8>(int const*)", "ep"),
        ("void userbuffers_fp16_sum_inplace_gpu_mc_rs<8>(int)", "tp"),
    ],
)
def test_communication_that_is_no_nccl_kernel(tmp_path, kernel, role):
    trace = TraceBuilder()
    trace.kernel("sgemm", 0, 100, launch=0)
    trace.kernel(kernel, 100, 900, launch=2)
    result = trace.load(tmp_path)
    assert (result.summary["exposed_comm_us"], result.summary["bound"]) == (900, "communication")
    assert result.table("groups").select("role", "bytes", "unsized_calls").rows() == [(role, None, 1)]


def test_a_peer_copy_communicates_inside_a_collective_only(tmp_path):
    trace = job(GROUPS[1:])
    trace.op("symm_mem::_low_contention_all_gather", 0, 10, dims=[[1000]])
    for start in (2, 500):
        trace.kernel("Memcpy PtoP (Device -> Device)", start + 10, 100, launch=start, cat="gpu_memcpy", bytes=2000)
    result = trace.load(tmp_path)
    assert result.table("launches")["class"].to_list() == ["communication", "memory"]
    assert collectives(result) == [("all_gather", 4000, "3", 1)]


def test_grouped_gemms_are_not_advised_to_be_grouped(tmp_path):
    def findings(kernel):
        trace = TraceBuilder()
        trace.run("aten::topk")
        for _ in range(16):
            for op, name in (("aten::mm", kernel), ("aten::silu", "silu_kernel"), ("aten::mm", kernel)):
                trace.run(op, name, host=100)
        return trace.load(tmp_path).table("findings")["code"]

    assert "expert_loop" in findings("gemm_bf16")
    assert "expert_loop" not in findings("void dpsk::grouped_gemm::fp8_ptp128c_outer<4096, 7168>()")


def test_groups_that_overlap_share_the_exposed_time_and_name_who_waited(tmp_path):
    """Compute covers 0 to 100. The data-parallel all-reduce runs from 50 to 600, and the other from 200 to 400."""
    trace = job([*GROUPS, {"pg_name": "7", "pg_desc": "mesh_dp", "pg_size": 4, "ranks": [1, 3, 5, 7]}])
    trace.kernel("sgemm", 0, 100, launch=0)
    trace.kernel("ncclDevKernel", 50, 550, launch=2, stream=20, **record("allreduce", 550_000, "7", 4))
    trace.kernel("ncclDevKernel", 200, 200, launch=4, stream=21, **record("allreduce", 100_000))
    trace.range("module/mlp/head", 5, 10)
    trace.op("aten::mm", 6, 5)
    trace.kernel("sgemm", 600, 100, launch=7)
    result = trace.load(tmp_path)
    columns = ("role", "group_size", "members", "bytes", "exposed_us", "bus_gbps", "module", "phase")
    assert result.table("groups").select(columns).rows() == [
        ("dp", 4, "1-7 by 2", 1_100_000, 400, 2 * 1.5, "head", "forward"),
        ("tp", 2, "4,5", 200_000, 100, 1, "head", "forward"),
    ]
    assert result.summary["exposed_comm_us"] == result.table("group_waits")["exposed_us"].sum() == 500
    assert by(result, "collectives", "process_group", "wall_us") == {"7": 450, "3": 100}


@pytest.mark.parametrize(
    ("description", "role"),
    [
        ("mesh_dp_shard", "dp"),
        ("DATA_PARALLEL_GROUP_WITH_CP", "dp"),
        ("TENSOR_MODEL_PARALLEL_GROUP", "tp"),
        ("PIPELINE_MODEL_PARALLEL_GROUP", "pp"),
        ("EXPERT_MODEL_PARALLEL_GROUP", "ep"),
        ("mesh_cp", None),
        ("undefined", None),
    ],
)
def test_a_groups_description_gives_its_role(tmp_path, description, role):
    trace = TraceBuilder()
    trace.kernel(
        "ncclDevKernel", 5, 50, launch=0, **record("allreduce", 8, **{"Process Group Description": description})
    )
    assert trace.load(tmp_path).table("groups")["role"].to_list() == [role]


def test_dtensors_backward_is_no_recomputation(tmp_path):
    trace = TraceBuilder()
    trace.op("_ToTorchTensor", 0, 5, seq=1)
    trace.node("_ToTorchTensorBackward", 10, 20, seq=1)
    trace.op("_FromTorchTensor", 12, 10, tid=2, seq=0)
    trace.kernel("ncclDevKernel_AllReduce", 20, 50, launch=14, tid=2)
    assert trace.load(tmp_path).table("launches")["phase"].to_list() == ["backward"]
