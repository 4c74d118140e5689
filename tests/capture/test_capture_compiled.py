import copy
import threading
from contextlib import closing

import pytest
import torch
from torch._dynamo.utils import counters

import capture
from capture.settings import Settings
from capture.watcher import Watcher

LAYERS = ["module/layer/layers.0", "module/layer/layers.1"]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def compiler_work():
    return counters["frames"]["total"], counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


def wrap_model(net):
    model = torch.compile(net, backend="eager")
    return model, model


def compile_model_in_place(net):
    net.compile(backend="eager")
    return net, net


def wrap_layers(net):
    for index, layer in enumerate(net.layers):
        net.layers[index] = torch.compile(layer, backend="eager")
    return net, net


def compile_layers_in_place(net):
    for layer in net.layers:
        layer.compile(backend="eager")
    return net, net


def compile_caller(net):
    return net, torch.compile(lambda x: net(x), backend="eager")


def break_the_graph(net):
    class Breaker(torch.nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x.sin()

    net.layers[0].mlp[1] = Breaker()


def add_own_hook(net):
    net.layers[0].norm.register_forward_hook(lambda *_: None)


def override_call(net):
    """As the layers of Hugging Face's models do."""

    class Layer(type(net.layers[0])):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs)

    for layer in net.layers:
        layer.__class__ = Layer


def compile_a_part_too(net):
    override_call(net)
    net.layers[1].compile(backend="eager")


def use_a_graph_module(net):
    net.layers[0].mlp = torch.fx.symbolic_trace(net.layers[0].mlp)


STYLES = [wrap_model, compile_model_in_place, wrap_layers, compile_layers_in_place, compile_caller]


@pytest.mark.parametrize("broken", [False, True], ids=["whole", "with_graph_break"])
@pytest.mark.parametrize("style", STYLES)
def test_a_window_makes_the_compiler_do_nothing(tmp_path, read, net, x, style, broken):
    if broken:
        break_the_graph(net)
    expected = net(x)
    model, call = style(net)
    call(x)
    before = compiler_work()
    assert before[1] > 0
    with capture.Window(tmp_path, start=2, steps=1, model=model) as window:
        for _ in range(5):
            torch.testing.assert_close(call(x), expected, rtol=0, atol=0)
            window.step()
    assert compiler_work() == before
    if style in (wrap_layers, compile_layers_in_place):
        # The call in which the graph breaks is an eager one.
        eager = ["module/mlp/layers.0.mlp"] if broken else []
        assert read(window.path).names("module/") == [LAYERS[0], *eager, LAYERS[1], "module/head/head"]


@pytest.mark.parametrize(("calls_before", "start"), [(0, 0), (0, 2), (1, 2)], ids=["traced", "watched", "unwatched"])
@pytest.mark.parametrize("change", [add_own_hook, override_call, compile_a_part_too, use_a_graph_module])
@pytest.mark.parametrize("style", [wrap_model, compile_model_in_place, compile_caller])
def test_calls_that_dynamo_traces_in_full_compile_as_in_a_plain_run(
    tmp_path, net, x, style, change, calls_before, start
):
    def work_under(folder):
        torch.compiler.reset()
        counters.clear()
        twin = copy.deepcopy(net)
        change(twin)
        model, call = style(twin)
        for _ in range(calls_before):
            call(x)
        with capture.Window(folder, start=start, steps=2, model=model) as window:
            for _ in range(6):
                call(x)
                window.step()
        return compiler_work()

    assert work_under(tmp_path) == work_under(None)


def test_code_compiled_while_hooked_has_no_graph_break(net, x):
    with capture.module_ranges(net):
        torch.compile(lambda: net(x), backend="eager", fullgraph=True)()
    assert compiler_work()[1:] == (1, 0)


def test_steps_that_compile_are_not_timed(tmp_path, read):
    double = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
    with capture.Window(tmp_path, start=10, steps=1) as window:
        for number in range(11):
            double(torch.ones(2 if number < 5 else 3))
            window.step()
    assert len(read(window.path).facts["unprofiled_steps_us"]) == 2  # 5 compiles, 6 follows it, 9 warms the profiler


def test_compiling_inside_the_window_is_reported(tmp_path, capsys, x):
    capture.trace(lambda: torch.compile(torch.sin, backend="eager")(x), tmp_path, warmup=0)
    assert "torch.compile worked inside the window" in capsys.readouterr().err


@pytest.mark.parametrize("broken", [False, True], ids=["whole", "with_graph_break"])
@pytest.mark.parametrize("style", STYLES[:4])
def test_the_command_steps_on_a_compiled_model_and_adds_no_graph(tmp_path, read, net, x, style, broken):
    if broken:
        break_the_graph(net)
    style(copy.deepcopy(net))[1](x)
    unwatched = compiler_work()
    torch.compiler.reset()
    counters.clear()
    with closing(Watcher(tmp_path, Settings(start=3, steps=2), threading.get_ident())):
        _, call = style(net)
        for _ in range(7):
            call(x)
    assert compiler_work() == unwatched
    assert read(tmp_path / "trace.pt.trace.json.gz").steps == [3, 4]
