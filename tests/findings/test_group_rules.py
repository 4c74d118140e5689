"""Advice by a group's role. One stream runs all kernels, so a saving is the time that is taken off them."""

import pytest

from tests.builders import AUTOGRAD, MAIN, TraceBuilder, by
from tests.compare.jobs import pipeline
from tests.findings.test_rules import codes_in

BIG = [[4096, 4096], [4096, 6400]]


def gemm(trace, gpu=1000, **how):
    trace.run("aten::mm", "gemm_bf16", gpu=gpu, dims=BIG, **how)


def collective(trace, name, gpu, role="dp", size=40_000_000, tid=MAIN):
    trace.run("record_param_comms", "ncclDevKernel", gpu=gpu, tid=tid)
    trace.events[-1]["args"] |= {"Collective name": name, "In msg nelems": size, "dtype": "Byte", "Group size": 4}
    trace.events[-1]["args"] |= {"Process Group Name": role, "Process Group Description": f"mesh_{role}"}


def micro_batch(trace, number, reduces):
    gemm(trace, seq=number)
    trace.node("MmBackward0", trace.now, 22, seq=number)
    trace.now += 1
    gemm(trace, tid=AUTOGRAD)
    if reduces:
        collective(trace, "allreduce", 3000, tid=AUTOGRAD)
    trace.now += 20


def small_collectives(trace, fixed=False):
    gemm(trace)
    for _ in range(1 if fixed else 100):
        collective(trace, "allreduce", 50, size=1000)


def reduce_every_microbatch(trace, fixed=False):
    for number in range(4):
        micro_batch(trace, number, reduces=not fixed or number == 3)


def fsdp_prefetch(trace, fixed=False):
    for layer in range(4):
        with trace.inside(f"module/block/layers.{layer}"):
            collective(trace, "_allgather_base", 800)
            if fixed and layer:  # it runs beside the block before
                trace.events[-1] |= {"ts": trace.events[-1]["ts"] - 900, "tid": 20}
                trace.events[-1]["args"]["stream"] = 20
                trace._gpu_free -= 800
            gemm(trace)


def last_bucket(trace, fixed=False):
    micro_batch(trace, 0, reduces=not fixed)


def tensor_parallel(trace, fixed=False):
    for _ in range(4):
        gemm(trace)
        collective(trace, "allreduce", 600, "ep" if fixed else "tp")


def pipeline_bubble(trace):
    made = pipeline([1000, 1000]).traces[0]
    trace.header, trace.events = made.header, made.events


def exposed_communication(trace, fixed=False):
    if not fixed:
        trace.run("record_param_comms", "ncclDevKernel_AllReduce", gpu=6000)
    gemm(trace)


SAVINGS = {
    exposed_communication: 6000,
    small_collectives: 99 * 50,  # one call stays
    reduce_every_microbatch: 3 * 3000,
    fsdp_prefetch: 3 * 800,  # the first has nothing to hide behind
    last_bucket: 3000,
    tensor_parallel: 4 * 600,
    pipeline_bubble: 9500 / 3 / 2,  # with 2 stages and 2 micro-batches it is a third of the step
}


def savings(folder, plant, **how):
    trace = TraceBuilder()
    plant(trace, **how)
    return by(trace.load(folder), "findings", "code", "saving_us")


def test_every_rule_has_a_planted_fault():
    assert codes_in("communication") == {plant.__name__ for plant in SAVINGS}


@pytest.mark.parametrize("plant", SAVINGS, ids=lambda plant: plant.__name__)
def test_planted_fault(tmp_path, plant):
    assert savings(tmp_path, plant)[plant.__name__] == pytest.approx(SAVINGS[plant], rel=0.02)


@pytest.mark.parametrize(
    "plant", [plant for plant in SAVINGS if plant is not pipeline_bubble], ids=lambda plant: plant.__name__
)
def test_a_job_without_the_fault_is_not_advised(tmp_path, plant):
    assert plant.__name__ not in savings(tmp_path, plant, fixed=True)


def test_a_gpu_that_mostly_waits_for_a_collective_is_bound_by_it(tmp_path):
    exposed_communication(trace := TraceBuilder())
    assert trace.load(tmp_path).summary["bound"] == "communication"


def test_ops_between_backwards_nodes_begin_no_micro_batch(tmp_path):
    trace = TraceBuilder()
    for number in range(2):
        gemm(trace, seq=number)
    for number in (1, 0):
        trace.node("MmBackward0", trace.now, 12, seq=number)
        trace.now += 1
        collective(trace, "reduce_scatter", 3000, tid=AUTOGRAD)
        trace.op("aten::div_", trace.now + 2, 1, tid=9)
        trace.now += 5
    assert "reduce_every_microbatch" not in trace.load(tmp_path).table("findings")["code"]
