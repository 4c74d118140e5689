"""torch 2.16 records the sends and receives of a `batch_isend_irecv` as one `batch_op_issue`."""

import pytest

import analyze
from tests.builders import EPOCH, TraceBuilder, by, linked
from tests.compare.jobs import pipeline

STAGES = {"pg_name": "2", "pg_desc": "mesh_pp", "backend_config": "cuda:nccl", "pg_size": 4, "ranks": [1, 3, 5, 7]}


def stage():
    return TraceBuilder(distributedInfo={"rank": 3, "world_size": 8, "pg_config": [STAGES]})


def transfer(trace, op, start, elements, peer, has_shapes=True):
    shapes = {"Input Dims": [[[elements]], [], [], []], "Input type": ["TensorList", "", "Scalar", "Scalar"]}
    shapes["Concrete Inputs"] = ["", "", str(peer), "0"]
    trace.event("cpu_op", f"c10d::{op}", start, 0.1, **(shapes if has_shapes else {}))


def record(sent, received, group="2", size=4):
    sizes = {"In msg nelems": sent, "Out msg nelems": received, "dtype": "BFloat16", "Process Group Ranks": "[]"}
    return {"Collective name": "batch_op_issue", "Process Group Name": group, "Group size": size, **sizes}


def issue(trace, start, sent, received, has_kernel=True, on_kernel=True):
    trace.event("cpu_op", "record_param_comms", start, 8, **record(sent, received))
    trace.range("nccl:batch_op_issue", start + 1, 6)
    if has_kernel:
        stated = record(sent, received) if on_kernel else {}
        trace.kernel("ncclDevKernel_SendRecv", start + 5, 50, launch=start + 2, **stated)


def messages(trace, folder):
    return linked(trace.write(folder / "trace.json")).messages.select("collective", "bytes", "peer").rows()


@pytest.mark.parametrize("on_kernel", [True, False])
def test_each_message_has_its_own_size_and_peer(tmp_path, on_kernel):
    trace = stage()
    for start, (op, elements, peer) in enumerate([("send", 1000, 2), ("recv_", 3000, 2), ("send", 500, 0)]):
        transfer(trace, op, start, elements, peer)
    issue(trace, 10, 1500, 3000, on_kernel=on_kernel)
    assert messages(trace, tmp_path) == [("send", 2000, 5), ("recv", 6000, 5), ("send", 1000, 1)]
    groups = trace.load(tmp_path).table("groups")
    assert groups.select("role", "calls", "bytes", "exposed_us").rows() == [("pp", 3, 9000, 50)]


def test_without_shapes_only_a_lone_message_has_a_size(tmp_path):
    trace = stage()
    transfer(trace, "send", 0, 1000, 2, has_shapes=False)
    issue(trace, 10, 1000, 0)
    transfer(trace, "send", 100, 1000, 2, has_shapes=False)
    transfer(trace, "recv_", 101, 3000, 2, has_shapes=False)
    issue(trace, 110, 1000, 3000)
    assert messages(trace, tmp_path) == [("send", 2000, None), ("send", None, None), ("recv", None, None)]


def test_a_batch_takes_nothing_from_a_lost_one_or_from_gloo(tmp_path):
    trace = stage()
    transfer(trace, "send", 0, 1000, 2)
    issue(trace, 10, 1000, 0, has_kernel=False)
    transfer(trace, "send", 50, 1, 2)
    trace.range("gloo:send", 50.05, 5)
    transfer(trace, "recv_", 100, 3000, 0)
    issue(trace, 110, 0, 3000)
    assert [row for row in messages(trace, tmp_path) if row[0] != "gloo:send"] == [("recv", 6000, 1)]


def waits(folder, has_ops):
    """Three stages, of which the middle one is slow, with each send and receive in a batch of its own."""
    job = pipeline([1000, 3000, 1000])
    for trace in job.traces:
        for kernel in [event for event in trace.events if event["args"].get("Collective name") in ("send", "recv")]:
            args, start = kernel["args"], kernel["ts"] - EPOCH
            sends = args["Collective name"] == "send"
            peer = args.pop("Dst Rank" if sends else "Src Rank")
            stated = record(250_000 * sends, 250_000 * (not sends), "0", 3)
            args |= stated
            trace.event("cpu_op", "record_param_comms", start - 0.1, 0.2, **stated)
            if has_ops:
                transfer(trace, "send" if sends else "recv_", start - 0.3, 250_000, peer)
    return analyze.ranks(job.write(folder))


def test_a_pipeline_waits_as_it_does_with_a_record_for_each_message(tmp_path):
    (plain := tmp_path / "plain").mkdir()
    (batched := tmp_path / "batched").mkdir()
    results = analyze.ranks(pipeline([1000, 3000, 1000]).write(plain)), waits(batched, has_ops=True)
    for column in ("wait_per_step_us", "waits_for"):
        assert by(results[1], "ranks", "rank", column) == by(results[0], "ranks", "rank", column)
    assert results[1].summary["straggler"] == 1


def test_batches_with_unknown_peers_are_not_matched_by_their_order(tmp_path):
    result = waits(tmp_path, has_ops=False)
    assert result.summary["straggler"] == 1
    assert set(result.table("matches").drop_nulls("wait_us")["collective"]) == {"allreduce"}
