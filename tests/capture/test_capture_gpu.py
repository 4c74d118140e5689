"""What only a GPU can show. Run these on one after changing how capture records."""

import base64
import csv
import gc
import gzip
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import capture

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
MIB = 2**20


@pytest.fixture(autouse=True)
def _no_garbage():
    gc.collect()


def test_the_trace_has_every_kernel_of_its_steps_and_no_other(tmp_path, read):
    x = torch.ones(2**28, device="cuda")  # large enough for the host to run far ahead

    def step():
        for _ in range(20):
            x.mul_(1)

    trace = read(capture.trace(step, tmp_path, calls=3))
    kernels = {e["args"]["correlation"] for e in trace.events if e["cat"] == "kernel"}
    assert len(kernels) == 60
    assert kernels == {e["args"]["correlation"] for e in trace.named("cudaLaunchKernel")}
    first, *_, last = trace.named("ProfilerStep")
    assert not [e for e in trace.events if "Synchronize" in e["name"] and first["ts"] < e["ts"] < last["ts"]]


@pytest.mark.skipif(torch.version.cuda in (None, "12.8", "12.9"), reason="waits are not recorded with this build")
def test_each_wait_names_its_stream_and_the_record_that_it_waits_for(tmp_path, read):
    streams, event = [torch.cuda.Stream() for _ in range(3)], torch.cuda.Event()
    x = torch.ones(1, device="cuda")
    waits = [(1, 0), (2, 1), (0, 2), (2, 0)]  # which stream waits for which, all through one event

    def step():
        for stream in streams:
            with torch.cuda.stream(stream):
                x.neg()
        for waiter, source in waits:
            other_thread.submit(event.record, streams[source]).result()  # as autograd's thread does
            streams[waiter].wait_event(event)

    def in_order(events, key):
        return [event["args"][key] for event in sorted(events, key=lambda event: event["args"]["correlation"])]

    with ThreadPoolExecutor(1) as other_thread:
        trace = read(capture.trace(step, tmp_path, calls=2))
        without = read(capture.trace(step, tmp_path, syncs=False))
    ids = in_order([event for event in trace.events if event["cat"] == "kernel"], "stream")
    records = trace.named("Stream Wait Event")
    assert in_order(records, "stream") == [ids[waiter] for waiter, _ in waits] * 2
    assert in_order(records, "wait_on_stream") == [ids[source] for _, source in waits] * 2
    record_calls = in_order(trace.named("cudaEventRecord"), "correlation")
    assert in_order(records, "wait_on_cuda_event_record_corr_id") == record_calls
    assert trace.facts["options"]["syncs"]
    assert not [event for event in without.events if event["cat"] in ("cuda_sync", "cuda_event")]
    assert not without.facts["options"]["syncs"]


def test_facts_give_the_windows_peak_and_the_device(tmp_path, read):
    torch.empty(512 * MIB, dtype=torch.uint8, device="cuda")
    held = torch.cuda.memory_allocated()
    jobs_peak, step = torch.cuda.max_memory_allocated(), lambda: torch.ones(64 * MIB, dtype=torch.uint8, device="cuda")
    facts = read(capture.trace(step, tmp_path)).facts
    assert torch.cuda.max_memory_allocated() == jobs_peak
    assert read(capture.trace(step, tmp_path, memory=False)).facts["peak_allocated_bytes"] is None
    assert facts["peak_allocated_bytes"] == held + 64 * MIB
    assert facts["peak_reserved_bytes"] == torch.cuda.memory_reserved()
    assert (facts["allocator"]["device_allocs"], facts["allocator"]["ooms"]) == (0, 0)
    assert facts["device"] == torch.cuda.get_device_name()


def test_a_benchmarks_peak_leaves_out_the_flush_buffer_and_leaves_the_jobs_alone():
    torch.empty(2048 * MIB, dtype=torch.uint8, device="cuda")
    held, jobs_peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
    timing = capture.benchmark(lambda: torch.ones(64 * MIB, dtype=torch.uint8, device="cuda"), repeats=3)
    assert (timing.peak_allocated_bytes, torch.cuda.max_memory_allocated()) == (held + 64 * MIB, jobs_peak)


def test_a_sweep_survives_running_out_of_gpu_memory(tmp_path):
    def build(size):
        weights = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
        return lambda: (weights, torch.empty(size, dtype=torch.uint8, device="cuda"))

    held = torch.cuda.memory_allocated()
    capture.sweep(build, [2**40, 32 * MIB], tmp_path)
    rows = csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines())
    assert [(row["status"], row["peak_allocated_bytes"]) for row in rows] == [
        ("out_of_memory", ""),
        ("ok", str(held + 96 * MIB)),
    ]


def test_optimizers_that_step_on_autograds_thread_make_one_step(run, result):
    run("""
        model.to("cuda")
        optimizers = {p: torch.optim.SGD([p]) for p in model.parameters()}
        for p in model.parameters():
            p.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
        for _ in range(8):
            model(x.to("cuda")).sum().backward()
    """)
    assert (result().steps, len(result().named("Optimizer.step"))) == ([3, 4], 2 * 4)


@pytest.mark.parametrize("start", [2, 4], ids=["while_armed", "before"])
def test_inductors_graphs_come_with_their_captures_and_modules(tmp_path, read, net, x, start):
    torch.compiler.reset()
    model, x = torch.compile(net.to("cuda"), mode="reduce-overhead"), x.to("cuda")

    def step():
        model(x).sum().backward()
        net.zero_grad()

    trace = read(capture.trace(step, tmp_path, model=model, warmup=start))
    replays = ["compiled/0", "graph/0", "cudaGraphLaunch", "compiled/1", "graph/1", "cudaGraphLaunch"]
    assert trace.names(("compiled/", "graph/", "cudaGraphLaunch")) == replays
    assert [products_in_capture(trace, number) for number in "01"] == [
        ["layers.0.mlp"] * 2 + ["layers.1.mlp"] * 2 + ["head"],
        ["head"] * 2 + ["layers.1.mlp"] * 4 + ["layers.0.mlp"] * 4,
    ]


def test_each_partition_of_a_graph_has_a_list_of_its_own(tmp_path, read, net, x):
    @torch.library.custom_op("kinetoscope_test::uncaptured", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
    def uncaptured(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    uncaptured.register_fake(torch.empty_like)
    torch.compiler.reset()
    net, x = net.to("cuda").requires_grad_(False), x.to("cuda")
    step = torch.compile(lambda: net.head(uncaptured(net.layers[1](x))), mode="reduce-overhead")
    trace = read(capture.trace(step, tmp_path, model=net, warmup=4))
    assert [products_in_capture(trace, number) for number in "01"] == [["layers.1.mlp"] * 2, ["head"]]


def products_in_capture(trace, number):
    """The modules of its matrix products, once its ops are seen to be the calls that its range lists."""
    events = json.loads(gzip.decompress(base64.b64decode(trace.facts["graph_captures"][number])))["traceEvents"]
    names = [event["name"] for event in sorted(events, key=lambda event: event["ts"])]
    (run,) = [name.partition("/")[2] for name in names if name.startswith("compiled/")]
    modules, calls = trace.facts["compiled"]["modules"], trace.facts["compiled"]["runs"][run]
    ops = [name for name in names if name.startswith("triton_") or name in ("aten::mm", "aten::addmm")]
    assert ops == [name for name, *_ in calls]
    return [modules[module][1] for name, module, *_ in calls if name.endswith("mm")]


def lines_of_launches(trace):
    """For each kernel in the order of their launches, the number of the line that holds all of its launch."""
    kernels = {event["args"]["correlation"] for event in trace.events if event["cat"] == "kernel"}
    launches = [
        event for event in trace.events if "Launch" in event["name"] and event["args"]["correlation"] in kernels
    ]
    lines = [event for event in trace.events if event["cat"] == "user_line"]

    def holds(line, launch):
        is_within = line["ts"] <= launch["ts"] and launch["ts"] + launch["dur"] <= line["ts"] + line["dur"]
        return is_within and line["args"]["line_thread"] == launch["tid"]

    names = [next((line["name"] for line in lines if holds(line, launch)), None) for launch in launches]
    return [name and int(name.partition(":")[2].split()[0]) for name in names]


def test_each_launch_is_on_its_line(tmp_path, read):
    x = torch.ones(8, device="cuda")

    def step():
        for _ in range(500):
            x.neg_()
            x.abs_()

    first = step.__code__.co_firstlineno
    assert lines_of_launches(read(capture.trace(step, tmp_path, calls=2))) == [first + 2, first + 3] * 1000


def test_compiled_kernels_are_on_the_line_that_calls_them(tmp_path, read):
    x = torch.ones(8, device="cuda")

    @torch.compile
    def compiled(x):
        x = x.cos() + 1
        torch._dynamo.graph_break()
        return x.sin() * 2

    def step():
        compiled(x)
        x.neg()

    first = step.__code__.co_firstlineno
    assert lines_of_launches(read(capture.trace(step, tmp_path))) == [first + 1, first + 1, first + 2]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="sys.settrace reaches only the loop's thread")
def test_autograds_thread_has_its_lines(tmp_path, read):
    x = torch.ones(8, device="cuda", requires_grad=True)
    gradient = torch.ones_like(x)

    class Negate(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.neg()

        @staticmethod
        def backward(context, gradient):
            return gradient.neg()

    trace = read(capture.trace(lambda: torch.autograd.grad(Negate.apply(x), x, gradient), tmp_path))
    assert lines_of_launches(trace) == [part.__code__.co_firstlineno + 2 for part in (Negate.forward, Negate.backward)]


@pytest.fixture
def alone():
    """Hides what earlier tests have left from the census."""
    gc.freeze()
    yield
    gc.unfreeze()


def bytes_of_kind(blocks, kind):
    return sum(size for _, size, its_kind, *_ in blocks if its_kind == kind)


def test_the_census_adds_up_and_agrees_with_the_memory_events(tmp_path, read, alone):
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False, device="cuda") for _ in range(2)))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.ones(8, 256, device="cuda")
    with capture.Window(tmp_path, start=2, steps=1) as window:
        for _ in range(3):
            held = torch.cuda.memory_allocated()
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            window.step()
    trace, weights = read(window.path), 2 * 256 * 256 * 4
    memory = trace.facts["memory"]
    assert sum(size for _, size, *_ in memory["before"]) == held
    kinds = ("parameters", "gradients", "optimizer_state")
    assert [bytes_of_kind(memory["before"], kind) for kind in kinds] == [weights, weights, 2 * weights]
    assert (memory["trainable_bytes"], memory["host_bytes"]["optimizer_state"]) == (weights, 2 * 4)  # counts of steps
    events = {(e["args"]["Addr"], e["args"]["Bytes"]) for e in trace.header["traceEvents"] if e["name"] == "[memory]"}
    assert {(address, -size) for address, size, kind, *_ in memory["before"] if kind == "gradients"} < events
    assert (memory["total_bytes"], memory["allowed_bytes"]) == (torch.cuda.mem_get_info()[1], None)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_allocator_reports_the_moment_of_failure(tmp_path, read, alone, phase):
    def ask_too_much(*_):
        held.append(torch.cuda.memory_allocated())
        torch.empty(2**40, dtype=torch.uint8, device="cuda")

    model, held = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.Tanh(), torch.nn.Linear(512, 1)).cuda(), []
    if phase == "forward":
        model[2].register_forward_pre_hook(ask_too_much)
    else:
        model[2].register_forward_hook(lambda _, __, output: output.register_hook(ask_too_much) and None)
    with pytest.raises(torch.cuda.OutOfMemoryError), capture.Window(tmp_path) as window:
        model(torch.ones(8, 256, device="cuda")).sum().backward()
    failure = read(window.path).facts["out_of_memory"]
    assert [failure[key] for key in ("step", "phase", "module", "requested_bytes")] == [0, phase, "2", 2**40]
    assert [failure["allocated_bytes"], sum(size for _, size, *_ in failure["blocks"])] == held * 2
    assert bytes_of_kind(failure["blocks"], "activations") == 8 * (256 + 512) * 4


def test_a_caught_error_costs_no_memory_and_no_statistics(tmp_path, alone):
    def fail_and_go_on():
        torch.cuda.reset_peak_memory_stats()
        requests = torch.cuda.memory_stats()["allocation.all.allocated"]
        saved = torch.ones(MIB, device="cuda", requires_grad=True).exp()
        with pytest.raises(torch.cuda.OutOfMemoryError):
            saved.repeat(2**20)
        del saved
        requests = torch.cuda.memory_stats()["allocation.all.allocated"] - requests
        return requests, torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()

    torch.ones(1, device="cuda")
    plain = fail_and_go_on()
    with capture.Window(tmp_path):
        assert fail_and_go_on() == plain
    assert list(tmp_path.iterdir()) == []


def test_the_command_waits_for_the_job_to_start_cuda(tmp_path, python, result):
    script = "import torch\nprint(torch.cuda.is_initialized())\ntorch.empty(2**40, dtype=torch.uint8, device='cuda')"
    (tmp_path / "job.py").write_text(script)
    assert python("-m", "capture", "job.py", status=1).stdout == "False\n"
    failure = result().facts["out_of_memory"]
    assert [failure[key] for key in ("is_setup", "is_exact", "line")] == [True, True, "job.py:3 in <module>"]


def test_a_failure_while_ddp_holds_its_lock_does_not_hang(tmp_path, python, read):
    script = """
import faulthandler, torch, torch.distributed as dist
faulthandler.dump_traceback_later(60, exit=True)
dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4096, 4096, bias=False, device="cuda"))
def hook(state, bucket):
    torch.empty(2**40, dtype=torch.uint8, device="cuda")
model.register_comm_hook(None, hook)
model(torch.ones(4096, device="cuda")).sum().backward()
"""
    (tmp_path / "job.py").write_text(script)
    python("-m", "capture", "job.py", status=1)
    failure = read(tmp_path / "traces" / "trace_rank0.pt.trace.json.gz").facts["out_of_memory"]
    assert [size for _, size, _, _, name, *_ in failure["blocks"] if name == "ddp_bucket"] == [64 * MIB]


def test_a_mask_that_is_only_on_the_gpu_is_read_without_a_sync_in_the_steps(tmp_path, read):
    class Masked(torch.nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x)

    model, x = Masked(2, 2, device="cuda"), torch.ones(2, device="cuda")
    mask = torch.arange(6, device="cuda") < torch.tensor([[6], [2]], device="cuda")
    trace = read(capture.trace(lambda: model(x, attention_mask=mask), tmp_path, calls=2, model=model))
    assert [(one["width"], one["lengths"]) for one in trace.facts["masks"]] == [(6, [6, 2])]
    first, last = trace.named("ProfilerStep")
    in_steps = [event["name"] for event in trace.events if first["ts"] < event["ts"] < last["ts"] + last["dur"]]
    assert not [name for name in in_steps if "Synchronize" in name or "Memcpy" in name]
