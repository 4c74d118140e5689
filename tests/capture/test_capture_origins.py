"""The modules of compiled code, with Inductor's CPU backend.

Most models here only multiply matrices, so that no C++ is compiled.
"""

import copy
import gc
import weakref

import pytest
import torch
import torch._inductor.codecache
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import capture
from capture.compiled import kernels
from capture.compiled.hooks import compiler_hooks

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.__version__ < "2.10", reason="needs torch 2.10")]
PRODUCTS = ("aten::mm", "aten::addmm")
FORWARD = ["layers.0.attn", "layers.0.mlp", "layers.0", "layers.1.attn", "layers.1.mlp", "layers.1", "head"]
# Each product has one for the gradient of its input, and one for that of its weight.
BACKWARD = [path for path in reversed(FORWARD) for _ in range(2)]


def linear():
    return nn.Linear(8, 8, bias=False)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.mlp = linear(), nn.Sequential(linear())
        self.weight = nn.Parameter(torch.eye(8))

    def forward(self, x):
        return self.mlp(self.attn(x)) @ self.weight


class Chain(nn.Module):
    def __init__(self, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList([layer(), layer()])
        self.head = linear()

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def times(x, weight):
    x = x @ weight
    torch._dynamo.graph_break()
    return x


class BrokenLayer(Layer):
    """Its last product is in a frame that has no module among its variables."""

    def forward(self, x):
        x = self.attn(x)
        torch._dynamo.graph_break()
        return times(self.mlp(x), self.weight)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture
def record(tmp_path, read):
    def record(model, call=None, *, warmup=2, **options):
        def step():
            model.zero_grad()
            (call or model)(torch.ones(3, 8, requires_grad=True)).sum().backward()

        return read(capture.trace(step, tmp_path, model=model, warmup=warmup, **options))

    return record


def calls_of(trace):
    """(name, path, fused, rerun) of each call, after checking the listed products against the ops that ran."""
    compiled, calls = trace.facts["compiled"], []
    for run in trace.named("compiled/"):
        rows = compiled["runs"][run["name"].partition("/")[2]]
        ran = [op["name"] for op in trace.named(PRODUCTS) if run["ts"] <= op["ts"] <= run["ts"] + run["dur"]]
        assert [name for name, *_ in rows if name in PRODUCTS] == ran
        calls += [(name, None if at is None else compiled["modules"][at][1], *rest) for name, at, *rest in rows]
    return calls


def products(trace, *, rerun=False):
    return [path for name, path, _, again in calls_of(trace) if name in PRODUCTS and again == rerun]


def wrap_model(model):
    return torch.compile(model), None


def compile_in_place(model):
    model.compile()
    return model, None


def compile_caller(model):
    holder = {"net": [model]}
    return model, torch.compile(lambda x: holder["net"][0](x))


@pytest.mark.parametrize("style", [wrap_model, compile_in_place, compile_caller])
def test_each_product_of_both_passes_has_its_module(record, style):
    trace = record(*style(Chain()))
    assert products(trace) == FORWARD + BACKWARD
    assert trace.facts["compiled"]["modules"] == [
        *(
            [kind, f"layers.{n}{part}"]
            for n in "01"
            for kind, part in [("layer", ""), ("attention", ".attn"), ("mlp", ".mlp")]
        ),
        ["head", "head"],
    ]


@pytest.mark.parametrize("in_place", [False, True])
def test_blocks_that_share_one_graph_have_their_own_modules(record, in_place):
    model = Chain()
    for number, layer in enumerate(model.layers):
        if in_place:
            layer.compile()
        else:
            model.layers[number] = torch.compile(layer)
    trace = record(model)
    assert counters["stats"]["unique_graphs"] == 1
    assert products(trace) == [path for path in FORWARD + BACKWARD if path != "head"]


def test_frames_that_resume_after_a_graph_break_serve_each_layer_in_turn(record):
    trace = record(torch.compile(Chain(BrokenLayer)))
    assert products(trace) == [path for path in FORWARD + BACKWARD if path != "head"]
    assert trace.names("module/") == ["module/layer/layers.0", "module/layer/layers.1", "module/head/head"]
    assert [reason for reason, _ in trace.facts["compiler"]["graph_breaks"]] == [
        "Call to `torch._dynamo.graph_break()`"
    ]


def test_checkpointed_products_that_run_again_are_marked(record):
    model = Chain()
    trace = record(model, torch.compile(lambda x: checkpoint(model.layers[1], x, use_reentrant=False)))
    # The layer's last product is not needed for any gradient.
    assert products(trace, rerun=True) == ["layers.1.attn", "layers.1.mlp"]
    assert products(trace) == FORWARD[3:6] + BACKWARD[2:8]


def test_attention_that_is_checkpointed_keeps_its_name_and_module(record):
    class Attention(nn.Module):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3)

    model = nn.ModuleDict({"attn": Attention()})
    trace = record(model, torch.compile(lambda x: checkpoint(model["attn"], x, use_reentrant=False)))
    op = "aten::_scaled_dot_product_flash_attention_for_cpu"
    attention = [(name, path, rerun) for name, path, _, rerun in calls_of(trace) if name.startswith(op)]
    assert attention == [(op, "attn", False), (op, "attn", True), (f"{op}_backward", "attn", False)]


class Step(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.forward = work


@pytest.mark.parametrize("dynamic", [False, True])
def test_many_nodes_on_a_small_tensor_do_not_outvote_the_one_that_uses_it(tmp_path, read, dynamic):
    model = nn.ModuleDict({"angles": Step(lambda x: (x * 2 + 1).neg()), "user": Step(lambda x, angles: x * angles)})
    step = torch.compile(lambda x, small: model["user"](x, model["angles"](small)), dynamic=dynamic)
    inputs = torch.ones(32, 8), torch.ones(8)
    path = capture.trace(lambda: step(*inputs), tmp_path, model=model, modules=lambda *_: "part", warmup=1)
    assert [call[1:3] for call in calls_of(read(path))] == [("user", True)]


def test_a_fused_kernel_goes_to_its_reduction_or_else_to_most_of_its_nodes(tmp_path, read):
    parts = {"many": lambda x: x.sin().cos().exp(), "one": lambda x: x.tan(), "other": lambda x: x.tanh()}
    model = nn.ModuleDict({name: Step(work) for name, work in (parts | {"sum": lambda x: x.sum(0)}).items()})
    weight = torch.eye(8)

    @torch.compile
    def step(x):
        x = model["one"](model["many"](x)) @ weight
        x = model["other"](model["one"](x)) @ weight
        return model["sum"](model["many"](x))

    path = capture.trace(lambda: step(torch.ones(32, 8)), tmp_path, model=model, modules=lambda *_: "part", warmup=1)
    assert [call[1:3] for call in calls_of(read(path))] == [
        ("many", True),
        (None, False),
        ("other", True),
        (None, False),
        ("sum", True),
    ]


def test_a_product_that_a_pattern_merges_with_a_sum_outside_keeps_its_module(tmp_path, read):
    model, x = Chain().requires_grad_(False), torch.ones(3, 8)
    step = torch.compile(lambda: x + model.head(x))
    assert calls_of(read(capture.trace(step, tmp_path, model=model))) == [("aten::addmm", "head", False, False)]


def test_a_cache_is_missed_once_if_it_was_warmed_without_capture_and_then_serves_the_modules(record):
    hits = []
    with torch._inductor.utils.fresh_cache():
        torch.compile(Chain())(torch.ones(3, 8, requires_grad=True)).sum().backward()
        for _ in range(2):
            torch.compiler.reset()
            assert products(record(torch.compile(Chain()))) == FORWARD + BACKWARD
            hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 1]


def test_the_same_code_from_other_modules_is_not_taken_from_the_cache(record):
    class Shuffled(Layer):
        def forward(self, x):
            return self.attn(self.mlp(x)) @ self.weight

    for layer, expected in [(Layer, ["attn", "mlp"]), (Shuffled, ["mlp", "attn"])]:
        assert products(record(torch.compile(layer())))[:2] == expected


def test_a_sweep_has_modules_though_it_compiles_before_it_traces(tmp_path, read):
    def build(_):
        model = torch.compile(Chain())
        return capture.Case(lambda: model(torch.ones(3, 8, requires_grad=True)).sum().backward(), model=model)

    (result,) = capture.sweep(build, [1], tmp_path, warmup=2, repeats=1)
    assert products(read(result.path)) == FORWARD + BACKWARD


def test_the_command_follows_a_compiler_that_the_script_loads_and_the_graphs_that_ddp_splits(tmp_path, python, result):
    (tmp_path / "job.py").write_text("""
import atexit, os, sys, torch
from torch import nn
assert "torch._dynamo" not in sys.modules and "torch._inductor.scheduler" not in sys.modules
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
class Net(nn.Module):
    def forward(self, x):
        return self.head(self.mlp(self.attn(x)))
model = Net()
for name in ("attn", "mlp", "head"):
    model.add_module(name, nn.Linear(600, 600, bias=False))
optimizer = torch.optim.SGD(model.parameters())
model = torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
for _ in range(4):
    model(torch.ones(3, 600)).sum().backward()
    optimizer.step()
atexit.register(os._exit, 0)  # torch can abort if gloo's threads are alive while Python shuts down
""")
    python("-m", "capture", "--start", "3", "--steps", "1", "job.py")
    (tmp_path / "traces" / "trace_rank0.pt.trace.json.gz").rename(tmp_path / "traces" / "trace.pt.trace.json.gz")
    assert len(result().named("compiled/")) == 6
    assert products(result()) == ["attn", "mlp", "head", "head", "head", "mlp", "mlp", "attn"]


def test_code_from_before_the_window_has_a_range_but_no_calls_and_the_user_is_told(record, capsys):
    model = torch.compile(Chain())
    model(torch.ones(3, 8, requires_grad=True)).sum().backward()
    trace = record(model)
    assert (trace.names("compiled/"), trace.facts["compiled"]["runs"]) == (["compiled/0"] * 2, {"0": []})
    assert "compiled before the window was opened" in capsys.readouterr().err


def test_a_failure_in_the_hooks_costs_only_the_modules(record, monkeypatch, capsys):
    monkeypatch.setattr(kernels.CallLists, "add_extern", lambda *_: 1 / 0)
    with torch._inductor.utils.fresh_cache():
        trace = record(torch.compile(Chain()))
    assert (len(trace.named("aten::mm")), "compiled" in trace.facts) == (len(FORWARD + BACKWARD), False)
    assert capsys.readouterr().err.count("compiled code has no modules") == 1


def test_without_modules_the_compiler_is_left_alone(tmp_path):
    inductor = torch._inductor.codecache.FxGraphHashDetails
    untouched = inductor.__init__
    with capture.Window(tmp_path, modules=False):
        assert inductor.__init__ is untouched
    with compiler_hooks.in_use():
        assert inductor.__init__ is not untouched
    assert inductor.__init__ is untouched


def test_the_reason_for_a_recompilation_is_short_and_has_no_path(tmp_path, read):
    double = torch.compile(lambda x, factor: x * len(factor), backend="eager")
    factors = iter(["a", "bb"])
    path = capture.trace(lambda: double(torch.ones(2), next(factors)), tmp_path, warmup=1)
    assert read(path).facts["compiler"]["recompilations"] == ["factor == 'a'"]


def test_a_model_that_the_job_drops_is_freed(tmp_path):
    model = Chain()
    step = torch.compile(lambda layer: layer(torch.ones(3, 8)))
    with capture.Window(tmp_path, start=1, steps=2, model=model) as window:
        step(model.layers[0])
        window.step()
        spare = copy.deepcopy(model.layers[0])
        step(spare)
        watch = weakref.ref(spare)
        del spare
        gc.collect()
        assert watch() is None
