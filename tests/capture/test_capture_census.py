"""The census of memory, with a stand-in for the allocator. test_capture_gpu.py has the real one."""

import copy
import gc
import threading
import time
import weakref
from collections import Counter, namedtuple
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import capture
from capture.census import allocator
from capture.census.take import take_census
from tests.capture.pretend_gpu import OUTSIDE, TOTAL

Row = namedtuple("Row", "address bytes kind module name shape dtype")
NET_BYTES = 576 * 4
reads_saved = pytest.mark.skipif(not hasattr(torch._C._autograd.SavedTensor, "data"), reason="torch is too old")


def rows_now(model=None):
    return take_census(0, model).rows(allocator.take_snapshot(0))


def totals(rows):
    sums = Counter()
    for row in rows:
        sums[row.kind] += row.bytes
    return sums


def described(rows, tensor):
    (row,) = [row for row in rows if row.address == tensor.untyped_storage().data_ptr()]
    return row[2:]


def of_kind(rows, kind):
    return [(row.module, row.name, row.bytes) for row in rows if row.kind == kind]


@pytest.fixture
def four_ranks():
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    yield
    dist.destroy_process_group()


def test_a_window_without_a_model_names_what_was_there_and_what_came(gpu, net, x, tmp_path, read):
    optimizer = torch.optim.AdamW(net.parameters())
    with capture.Window(tmp_path, start=1, steps=1) as window:
        net(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        at_start = gpu.blocks()
        window.step()
        net(x).sum().backward()
        window.step()
    memory = read(window.path).facts["memory"]
    before, after = ([Row(*row) for row in memory.pop(key)] for key in ("before", "after"))
    assert {row.address: row.bytes for row in before} == at_start
    # Two moments for each parameter, and a count of steps for each of the 9 tensors.
    assert totals(before) == {"parameters": NET_BYTES, "optimizer_state": 2 * NET_BYTES + 9 * 4, "temporaries": 96}
    assert totals(after) == {"gradients": NET_BYTES}
    weight = net.layers[1].mlp[0].weight
    assert described(before, weight) == ("parameters", "layers.1.mlp.0", "weight", [16, 8], "float32")
    assert described(before, optimizer.state[weight]["exp_avg"])[:3] == ("optimizer_state", "layers.1.mlp.0", "exp_avg")
    assert described(after, weight.grad)[:3] == ("gradients", "layers.1.mlp.0", "weight")
    assert memory == {
        "gpu": 0,
        "total_bytes": TOTAL,
        "allowed_bytes": TOTAL // 2,
        "outside_bytes": OUTSIDE,
        "graph_pool_bytes": 0,
        "expandable_segments": False,
        "host_bytes": {"parameters": 0, "gradients": 0, "optimizer_state": 0},
        "trainable_bytes": NET_BYTES,
        "optimizers": ["AdamW"],
        "fused_optimizer": False,
        "output_features": 4,
    }


@pytest.mark.parametrize(("new_floats", "searches"), [(1, 1), (1000, 2)])
def test_the_search_is_made_a_step_early_and_again_only_if_much_is_new(
    gpu, net, x, tmp_path, read, monkeypatch, new_floats, searches
):
    made, get_objects = [], gc.get_objects
    monkeypatch.setattr(gc, "get_objects", lambda: made.append(1) or get_objects())
    with capture.Window(tmp_path, start=1, steps=1) as window:
        net(x).sum().backward()
        new = torch.ones(new_floats)
        window.step()
        assert len(made) == searches
        window.step()
    before = [Row(*row) for row in read(window.path).facts["memory"]["before"]]
    assert (totals(before)["gradients"], described(before, x)[0]) == (NET_BYTES, "temporaries")
    assert described(before, new)[0] == ("temporaries" if searches == 2 else None)


def test_a_thread_that_builds_tuples_is_not_disturbed():
    def build():
        while not done.is_set():
            tuple(time.sleep(0) for _ in range(12))  # more than the room that a tuple begins with

    done = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        building = thread.submit(build)
        take_census(0, None)
        done.set()
    assert building.exception() is None


def test_without_memory_events_only_the_lists_are_left_out(gpu, net, x, tmp_path, read):
    memory = read(capture.trace(lambda: net(x), tmp_path, warmup=0, memory=False)).facts["memory"]
    assert (memory["trainable_bytes"], memory["optimizers"], memory["fused_optimizer"]) == (NET_BYTES, [], None)
    assert not {"before", "after"} & memory.keys()


def test_without_a_gpu_there_is_no_census(net, x, tmp_path, read):
    assert "memory" not in read(capture.trace(lambda: net(x), tmp_path, warmup=0)).facts


def test_a_census_that_fails_costs_only_itself(gpu, net, x, tmp_path, read, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: 1 / 0)
    trace = read(capture.trace(lambda: net(x), tmp_path, warmup=0))
    assert (trace.steps, trace.facts.get("memory"), gc.isenabled()) == ([0], None, True)
    assert "does not say what holds the GPU's memory" in capsys.readouterr().err


def test_a_snapshot_has_the_blocks_in_use_on_one_gpu(gpu, monkeypatch):
    def segment(device, address, pool, *blocks):
        sizes = {"total_size": sum(size for size, _ in blocks), "segment_pool_id": pool, "is_expandable": True}
        return {"device": device, "address": address, **sizes, "blocks": [{"size": n, "state": s} for n, s in blocks]}

    used, free, waiting = "active_allocated", "inactive", "active_pending_free"
    segments = [
        segment(0, 5000, (0, 1), (512, free), (1024, used)),
        segment(0, 1000, (0, 0), (512, used), (2048, waiting), (700, free), (512, used)),
        segment(1, 9000, (0, 2), (4096, used), (4096, free)),
    ]
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    snapshot = allocator.take_snapshot(0)
    assert [block[:2] for block in snapshot.blocks] == [(1000, 512), (4260, 512), (5512, 1024)]
    assert (snapshot.largest_free, snapshot.in_private_pools, snapshot.is_expandable) == (700, 1536, True)


def test_tied_frozen_and_mixed_weights_buffers_and_other_models(gpu):
    model = nn.ModuleDict({"embed": nn.Embedding(10, 4), "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 10, False)})
    model.head.weight = model.embed.weight
    model.norm.requires_grad_(False).bfloat16()
    average, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters())
    rows = rows_now()
    own = [("embed", "weight", 160), ("norm", "weight", 8), ("norm", "bias", 8)]
    assert of_kind(rows, "parameters") == own + [(f"(ModuleDict).{module}", *rest) for module, *rest in own]
    assert totals(rows)["buffers"] == 2 * (8 + 8 + 8)
    assert described(rows, average.norm.running_var) == (
        "buffers",
        "(ModuleDict).norm",
        "running_var",
        (4,),
        "bfloat16",
    )
    assert take_census(0, None).facts["trainable_bytes"] == 160
    assert optimizer.state == {}  # a defaultdict, which a careless look would fill


def test_master_weights_and_nested_state_are_the_optimizers(gpu, net):
    net.bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in net.parameters()]
    optimizer = torch.optim.SGD(masters)
    masters[-1].grad = torch.ones(4, 8)
    optimizer.state[masters[-1]] = {
        "quantised": SimpleNamespace(codes=torch.ones(32, dtype=torch.uint8), scales=[{"inner": torch.ones(2)}]),
        "wrapped": TwoTensor(torch.ones(3), torch.ones(3)),
    }
    rows = rows_now()
    assert totals(rows) == {"parameters": NET_BYTES // 2, "gradients": 128, "optimizer_state": NET_BYTES + 32 + 8 + 24}
    assert described(rows, masters[2])[:3] == ("optimizer_state", "layers.0.mlp.0", "master_weight")
    assert described(rows, optimizer.state[masters[-1]]["wrapped"].b)[:3] == ("optimizer_state", "head", "wrapped")


def test_a_parameter_outside_any_module_is_no_master_weight(gpu, net):
    prompt = torch.ones(5, requires_grad=True)
    _optimizer = torch.optim.SGD([prompt, *net.parameters()])
    assert described(rows_now(), prompt)[:2] == ("parameters", None)


def test_state_on_the_host_is_counted_apart(gpu, net, x, monkeypatch):
    optimizer = torch.optim.SGD(net.parameters(), momentum=0.9)
    net.layers[0].requires_grad_(False)
    net(x).sum().backward()
    optimizer.step()
    monkeypatch.setattr(allocator, "device_of", lambda gpu: torch.device("cuda", gpu))
    facts, trained = take_census(0, net).facts, (272 + 32) * 4
    assert facts["host_bytes"] == {"parameters": NET_BYTES, "gradients": trained, "optimizer_state": trained}
    assert facts["trainable_bytes"] == 0


def test_gradients_in_one_buffer_belong_to_what_holds_them_all(gpu, net):
    first, _, second = net.layers[1].mlp
    flat = torch.ones(256)
    first.weight.grad, second.weight.grad = flat[:128].view(16, 8), flat[128:].view(8, 16)
    assert described(rows_now(), flat) == ("gradients", "layers.1.mlp", "weight", None, "float32")


@pytest.mark.parametrize(("as_views", "copies"), [(True, 1), (False, 2)])
def test_the_buckets_of_ddp_are_gradients(gpu, net, x, as_views, copies):
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        model = nn.parallel.DistributedDataParallel(net, gradient_as_bucket_view=as_views)
        for _ in range(3):
            model(x).sum().backward()
        assert totals(rows_now())["gradients"] == copies * NET_BYTES
        model.zero_grad()
        assert of_kind(rows_now(), "gradients") == [(None, "ddp_bucket", NET_BYTES)]
    finally:
        dist.destroy_process_group()


def test_fsdp2_has_its_shards_and_the_copies_that_are_gathered(gpu, net, x, four_ranks):
    fsdp = pytest.importorskip("torch.distributed.fsdp._fully_shard")
    mesh = dist.device_mesh.init_device_mesh("cpu", (4,))
    for part in (*net.layers, net):
        fsdp.fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(net.parameters(), momentum=0.9)
    net(x).sum().backward()
    optimizer.step()
    sums = totals(rows_now())
    assert [sums[kind] for kind in ("parameters", "gradients", "optimizer_state")] == [NET_BYTES // 4] * 3
    net.layers[1].unshard()
    rows = rows_now()
    assert (totals(rows)["parameters"], totals(rows)["optimizer_state"]) == (NET_BYTES // 4 + 272 * 4, NET_BYTES // 4)
    assert {("layers.1.mlp.0", "weight", 128), ("layers.1.mlp.0", "weight (unsharded)", 512)} < {
        *of_kind(rows, "parameters")
    }
    assert take_census(0, None).facts["trainable_bytes"] == NET_BYTES // 4


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_has_its_flat_parameters(gpu, net, x, four_ranks, use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    policy = ModuleWrapPolicy([type(net.layers[0])])
    model = FullyShardedDataParallel(
        net, auto_wrap_policy=policy, device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    optimizer, inside = torch.optim.SGD(model.parameters(), momentum=0.9), []
    model(x).sum().backward()
    optimizer.step()
    shards = [("head", "_flat_param", 32), ("layers.0", "_flat_param", 272), ("layers.1", "_flat_param", 272)]
    rows = rows_now()
    assert Counter(of_kind(rows, "parameters")) == Counter(shards)
    assert [totals(rows)[kind] for kind in ("gradients", "optimizer_state")] == [NET_BYTES // 4] * 2
    net.layers[1].mlp.register_forward_hook(lambda *_: inside.extend([rows_now(), take_census(0, None).facts]))
    model(x)
    gathered = [("head", "_flat_param (unsharded)", 128), ("layers.1", "_flat_param (unsharded)", 1088)]
    assert Counter(of_kind(inside[0], "parameters")) == Counter(shards + gathered)
    assert inside[1]["trainable_bytes"] == NET_BYTES // 4


@reads_saved
def test_activations_come_in_order_with_the_module_that_made_them(gpu, net, x):
    _loss = net(x).log_softmax(1).sum()
    found = [(row.module, row.bytes) for row in rows_now() if row.kind == "activations"]

    def layer(n):
        # The norm's mean, spread and output; the input and the output of the GELU; the residual sum.
        norm, mlp = f"layers.{n}.norm", f"layers.{n}.mlp"
        return [(norm, 12), (norm, 12), (norm, 96), (f"{mlp}.0", 192), (mlp, 192), (f"layers.{n}", 96)]

    assert found == [("layers.0.norm", 96), *layer(0), *layer(1), (None, 48)]  # the first is the input


@reads_saved
def test_a_frozen_norm_that_is_written_out_belongs_to_the_layer_that_it_begins(gpu):
    class RMSNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(4), requires_grad=False)

        def forward(self, x):
            return self.weight * (x * x.pow(2).mean(1, keepdim=True).rsqrt())

    def layer():
        return nn.ModuleDict({"norm": RMSNorm(), "proj": nn.Linear(4, 4)})

    model, x = nn.ModuleList([layer(), layer()]), torch.ones(3, 4)
    for part in model:
        x = part.proj(part.norm(x)).relu()
    assert of_kind(rows_now(), "activations")[1:] == [
        ("0", "ReluBackward0", 48),
        ("1.norm", "RsqrtBackward0", 12),
        ("1.norm", "AddmmBackward0", 48),
        ("1", "ReluBackward0", 48),
    ]


@reads_saved
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints_show_their_inputs_and_are_not_run_again(gpu, net, x, use_reentrant):
    calls = []
    net.layers[0].register_forward_pre_hook(lambda *_: calls.append(1))
    hidden = x.requires_grad_() * 2
    for layer in net.layers:
        hidden = checkpoint(layer, hidden, use_reentrant=use_reentrant)
    found = of_kind(rows_now(), "activations")
    assert [(name, size) for _, name, size in found if size > 8] == [("checkpoint", 96)] * 2
    assert (found[-1][0], calls) == ("layers.0", [1])


@reads_saved
def test_custom_functions_and_hooks_show_what_they_keep_and_nothing_is_unpacked(gpu, x):
    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(torch.ones(5))
            context.mask = torch.ones(7)
            return x + 1

    with torch.autograd.graph.saved_tensors_hooks(lambda saved: (saved.detach().half(), 1), lambda _: pytest.fail()):
        hidden = x.requires_grad_().sin()
    hidden = Keep.apply(hidden)
    assert of_kind(rows_now(), "activations") == [
        (None, "SinBackward0", 48),
        (None, "KeepBackward", 20),
        (None, "KeepBackward", 28),
    ]


def test_other_tensors_are_temporaries_and_say_which_module_keeps_them(gpu, net):
    net.head.history = [torch.ones(3)]
    loose = torch.ones(2, 5)[0]
    assert of_kind(rows_now(), "temporaries") == [("head", "history", 12), (None, None, 40)]
    assert described(rows_now(), loose)[3] == (2, 5)


def test_a_census_makes_no_tensor_and_keeps_none(gpu, x, recwarn):
    model = nn.Sequential(nn.Embedding(3, 8, sparse=True), nn.LazyLinear(2))
    model[0](torch.tensor([1])).sum().backward()
    output, _meta = model[0].weight.exp(), torch.ones(2, device="meta")
    references, gpu.refuses = (
        [weakref.ref(model), weakref.ref(output)],
        lambda op, size: op not in ("_indices", "_values"),
    )
    recwarn.clear()
    _census = take_census(0, model)
    del model, output
    assert ([reference() for reference in references], list(recwarn)) == ([None, None], [])


def test_a_model_with_no_linear_head_is_as_wide_as_its_embedding(gpu, tmp_path, read):
    model = nn.ModuleDict({"words": nn.Embedding(50, 4), "layers": nn.ModuleList([nn.Linear(4, 7)])})
    with capture.Window(tmp_path, start=0, steps=1, model=model) as window:
        model.layers[0](model.words(torch.tensor([1])))
        window.step()
    assert read(window.path).facts["memory"]["output_features"] == 50
