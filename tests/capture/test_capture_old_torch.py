"""Any of torch's private names may be missing. That costs a feature and gives a message, and no more."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import capture
from capture import private
from tests.capture.scripts import PRELUDE

TRAINING = """
optimizer = torch.optim.SGD(model.parameters())
for _ in range(8):
    model(x).sum().backward()
    optimizer.step()
"""
# The names that go missing together, and what the user is told.
LOSSES = [
    (["_C._current_graph_task_id"], "a backward pass that another thread starts is not seen"),
    (["_C._autograd._get_sequence_nr"], "every backward pass is taken to follow a forward pass"),
    (["_C._autograd._profiler_enabled"], "a profiler of the job's own is not noticed"),
    (["autograd._engine_run_backward"], "torch.autograd.grad is not seen"),
    (["_dynamo.utils.counters"], "steps in which torch.compile works are taken for steady ones"),
    (["distributed.distributed_c10d._update_default_pg"], "ranks that the script starts itself are not traced"),
]


@pytest.fixture
def remove(monkeypatch):
    """Hides names from capture. torch itself needs them, so they cannot be deleted."""

    def remove(names):
        hidden = {name.rpartition(".")[2] for name in names}
        look_up = private.look_up
        monkeypatch.setattr(private, "_reported", {name for name in private._reported if "origins" in name})
        monkeypatch.setattr(
            private, "look_up", lambda owner, path: None if hidden & {*path.split(".")} else look_up(owner, path)
        )

    return remove


@pytest.mark.parametrize(("names", "message"), LOSSES, ids=[names[0] for names, _ in LOSSES])
def test_a_missing_name_is_reported_once_and_the_trace_is_written(run, result, remove, names, message):
    remove(names)
    done = run(TRAINING)
    assert (done.exit_code, done.stderr.count(message), done.stderr.count(" has no ")) == (0, 1, 1)
    assert (result().steps, result().names("module/")) == ([3, 4], ["module/mlp/mlp", "module/head/head"] * 2)


def test_with_none_of_them_optimizers_in_backward_are_still_safe(run, result, remove):
    remove([name for names, _ in LOSSES for name in names])
    run("""
        optimizers = {p: torch.optim.SGD([p]) for p in model.parameters()}
        for p in model.parameters():
            p.register_post_accumulate_grad_hook(lambda p: optimizers[p].step())
        for _ in range(8):
            model(x).sum().backward()
    """)
    assert (result().steps, len(result().named("Optimizer.step"))) == ([3, 4], 2 * 4)


def test_without_the_call_of_modules_the_steps_are_still_traced(run, result, remove):
    remove(["nn.Module._call_impl"])
    assert "has no nn.Module._call_impl" in run(TRAINING).stderr
    assert (result().steps, result().names("module/")) == ([3, 4], [])


def test_capture_imports_and_traces_without_the_names_that_it_binds_early(tmp_path, python, result):
    script = """
del torch._C._autograd._record_function_with_args_enter
import torch._dynamo
for name in ("_FrameAction", "skip_code"):
    vars(torch._C._dynamo.eval_frame).pop(name, None)
import capture
capture.trace(lambda: model(x), "traces", model=model)
"""
    said = python("-c", PRELUDE + script).stderr
    assert ("modules have no ranges" in said, "torch.compile may compile again" in said) == (True, True)
    assert len(result().named("aten::addmm")) == 2


def test_a_build_without_kineto_runs_the_script_and_says_why_there_is_no_trace(run, monkeypatch):
    monkeypatch.setattr(torch.autograd, "kineto_available", lambda: False)
    done = run(TRAINING + "print('ran')")
    assert (done.exit_code, done.stdout) == (1, "ran\n")
    assert "lacks Kineto" in done.stderr


def test_an_unknown_flat_parameter_leaves_the_count_unknown(tmp_path, read, remove, capsys):
    model = nn.Linear(2, 2)
    model._flat_param = torch.ones(3)
    assert read(capture.trace(lambda: None, tmp_path, model=model, warmup=0)).facts["parameters"] is None
    assert "the parameters of an FSDP model are not counted" in capsys.readouterr().err


def test_no_private_name_of_torch_is_used_without_a_look_up():
    direct = re.compile(r"^[^#\"]*\b(torch|nn|dist)(\.\w+)*\._[A-Za-z]", re.MULTILINE)
    assert [path.name for path in Path(capture.__file__).parent.rglob("*.py") if direct.search(path.read_text())] == []
