"""The arguments of events reach the linked tables, whichever chunk they came in."""

from analyze.read.reader import read_trace
from tests.builders import TraceBuilder, linked

SEND = {
    "Collective name": "send",
    "In msg nelems": 100,
    "Out msg nelems": 100,
    "dtype": "BFloat16",
    "Group size": 4,
    "Process Group Name": "3",
    "Process Group Description": "mesh_pp",
    "Process Group Ranks": "[0, 1, 2, 3]",
    "Dst Rank": 0,
    "Seq": 17,
    "Comms Id": 2**64 - 1,
}


def test_sync_records(tmp_path):
    trace = TraceBuilder()
    trace.run("aten::mm")
    record, wait = trace.call("cudaEventRecord", 5), trace.call("cudaStreamWaitEvent", 6)
    waits = {"wait_on_stream": 7, "wait_on_cuda_event_id": 2, "wait_on_cuda_event_record_corr_id": record}
    trace.event("cuda_sync", "Stream Wait Event", 6, 0, pid=0, tid=13, device=0, stream=13, correlation=wait, **waits)
    unknown = waits | {"wait_on_stream": -1, "wait_on_cuda_event_record_corr_id": -1}
    trace.event("cuda_sync", "Event Sync", 8, 500, pid=0, tid=1, device=0, stream=-1, correlation=9, **unknown)
    trace.event("cuda_event", "Event Record", 5, 0, pid=0, tid=7, device=0, stream=7, correlation=record, event_id=2)
    syncs = linked(trace.write(tmp_path / "trace.json")).syncs
    assert syncs.select(
        "kind", "stream", "correlation", "event_id", "awaited_stream", "awaited_correlation"
    ).rows() == [
        ("stream_wait", 13, wait, 2, 7, record),
        ("event_sync", None, 9, 2, None, None),
        (None, 7, record, 2, None, None),
    ]
    result = trace.load(tmp_path)
    assert (result.summary["gpu_events"], result.summary["window_us"]) == (1, 10)  # they are not work


def test_a_collective_on_a_host_op(tmp_path):
    trace = TraceBuilder()
    trace.event("cpu_op", "record_param_comms", 0, 5, **SEND)
    tables = linked(trace.write(tmp_path / "trace.json"))
    assert tables.collectives.row(tables.ops["collective_id"].item(), named=True) == {
        "collective": "send",
        "message_bytes": 200,
        "group": "3",
        "group_size": 4,
        "group_description": "mesh_pp",
        "group_ranks": "[0, 1, 2, 3]",
        "source_rank": None,
        "target_rank": 0,
        "group_sequence": 17,
        "comms_id": str(2**64 - 1),
    }


def test_inductors_arguments_and_rocms_kernel_name(tmp_path):
    trace = TraceBuilder()
    about = {"kernel_name": "triton_0", "kernel_hash": "abc", "kernel_backend": "triton"}
    trace.event(
        "cpu_op", "triton_0", 0, 5, **about, kernel_flop=2048, kernel_num_gb=0.5, kernel_kwargs="XBLOCK=16,R0_BLOCK=8"
    )
    trace.event("cuda_runtime", "hipModuleLaunchKernel", 1, 2, correlation=1, kernel="triton_0_impl")
    tables = linked(trace.write(tmp_path / "trace.json"))
    kernel = tables.compiled_kernels.row(tables.ops["compiled_id"].item())
    assert kernel == (2048, 5e8, 16)
    assert (tables.names[tables.calls["kernel_name_id"].item()], tables.calls["op_id"].item()) == ("triton_0_impl", 0)


def test_arguments_of_an_odd_type_are_unknown_and_no_damage(tmp_path):
    trace = TraceBuilder()
    trace.event("cpu_op", "op", 0, 5, **SEND | {"Seq": "late", "Dst Rank": [1]}, kernel_hash=7, kernel_flop="N/A")
    trace.kernel("k", 3, 1, launch=1, **{"graph id": "none", "graph node id": 1.5}, grid=["a", 10**30, 1])
    tables = linked(trace.write(tmp_path / "trace.json"))
    assert tables.notices == []
    assert tables.collectives.select("group_sequence", "target_rank").row(0) == (None, None)
    assert (tables.compiled_kernels["flops"].item(), tables.launches["blocks"].item()) == (None, None)


def test_an_end_record_in_a_later_chunk_closes_its_span_and_brings_its_arguments(tmp_path):
    trace = TraceBuilder()
    for index in range(30):
        begin = trace.event("kernel", f"k{index}", 100 * index, None, pid=0, tid=7)
        begin["ph"] = "B"
        trace.events.append(begin | {"ph": "E", "ts": begin["ts"] + index + 1, "args": {"correlation": index + 1}})
    gpu = read_trace(trace.write(tmp_path / "trace.json"), chunk_bytes=100, jobs=1).gpu
    assert gpu.select("dur", "correlation").rows() == [(1000 * count, count) for count in range(1, 31)]
