"""In these scripts, `mark()` runs an op whose one size is the number of the line that calls it, as Python gives it."""

import gc
import sys
import textwrap
from itertools import pairwise

import pytest
import torch

import capture
from capture.dynamo import compilations
from capture.lines import recorder
from tests.capture.scripts import PRELUDE

HAS_MONITORING = sys.version_info >= (3, 12)
# Generated code is not the user's, so the op belongs to the line that calls `mark`.
MARK = """
exec("def mark(): return torch.ones(sys._getframe(1).f_lineno).neg()")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""


def job(step, before=""):
    loop = "for number in range(6):\n" + textwrap.indent(textwrap.dedent(step), "    ")
    return MARK + textwrap.dedent(before) + loop + "\n    model(x).sum().backward()\n    optimizer.step()\n"


def lines_of(trace):
    return [event for event in trace.events if event["cat"] == "user_line"]


def line_at(trace, event):
    """The name of the line that holds the event's middle."""
    middle = event["ts"] + event["dur"] / 2
    own = (line for line in lines_of(trace) if line["args"]["line_thread"] == event["tid"])
    return next((line["name"] for line in own if line["ts"] <= middle < line["ts"] + line["dur"]), None)


def marks(trace):
    """The functions that made the marks, once each has been found on its line."""
    found = [(event["args"]["Input Dims"][0][0], line_at(trace, event)) for event in trace.named("aten::neg")]
    assert [(line, name) for line, name in found if f".py:{line} in " not in str(name)] == []
    return [name.partition(" in ")[2] for _, name in found]


def number_of(text, body):
    return next(number for number, line in enumerate((PRELUDE + body).splitlines(), 1) if text in line)


def test_every_op_is_on_the_line_that_made_it(run, result):
    before = """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                return x * 2
            @staticmethod
            def backward(context, gradient):
                mark()
                return gradient * 2
        def inner():
            return mark()
        def fails():
            mark()
            raise KeyError
        def batches():
            while True: mark(), (yield), mark()
        def rerun(x):
            mark()
            return x.sin()
        import contextlib, torch.utils.checkpoint
        older_than_the_window = batches()
        next(older_than_the_window)
    """
    step = """
        mark()
        inner(), mark()
        try:
            fails()
        except KeyError:
            mark()
        next(older_than_the_window), mark()
        Scale.apply(model(x)).sum().backward(), mark()
        torch.utils.checkpoint.checkpoint(rerun, model(x), use_reentrant=False).sum().backward()
    """
    assert run(job(step, before)).exit_code == 0
    top = "<module>"
    expected = [top, "inner", top, "fails", top, "batches", "batches", top, "backward", top, "rerun", "rerun"]
    assert marks(result()) == 2 * expected


def test_the_users_code_inside_a_librarys_modules_has_its_lines(run, result):
    before = """
        nn = torch.nn
        class Own(nn.Module):
            def forward(self, x):
                return mark() is None or x
        class OwnPart(nn.Conv1d):
            def _conv_forward(self, x, *rest):
                return mark() is None or x
        def activation(x):
            return mark() is None or x
        def replaced(x):
            return mark() is None or x
        def hook(module, inputs, output):
            if module is model[0][0]: mark()
        def closure():
            mark()
        layer = nn.TransformerEncoderLayer(2, 1, 2, activation=activation)
        plain = nn.Sequential(nn.Linear(2, 2))
        model = nn.Sequential(plain, nn.Sequential(Own()), OwnPart(1, 1, 1), layer, nn.Identity())
        model[-1].forward = replaced
        x, optimizer = torch.ones(1, 2), torch.optim.AdamW(model.parameters())
    """
    step = """
        register = plain[0].register_forward_hook if number % 2 else nn.modules.module.register_module_forward_hook
        with register(hook):
            plain(x), mark()
        try:
            plain(None)
        except TypeError:
            mark()
    """
    assert run(job(step, before).replace("optimizer.step()", "optimizer.step(closure)")).exit_code == 0
    assert marks(result()) == 2 * [
        *("hook", "<module>", "<module>"),
        *("forward", "_conv_forward", "activation", "replaced", "closure"),
    ]


def calling_back(call):
    """A job whose model is a library's, and reaches the function `reached` in a way that capture cannot foresee."""
    before = f"""
        class Watched(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                if function is torch.nn.functional.linear: reached()
                return super().__torch_function__(function, types, args, kwargs)
        def reached():
            {call}
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        x, optimizer = torch.ones(2), torch.optim.SGD(model.parameters(), 0.1)
    """
    return job("model(x.as_subclass(Watched))\nmark()", before)


@pytest.mark.skipif(HAS_MONITORING, reason="sys.monitoring does not slow libraries")
def test_a_librarys_module_runs_untraced_on_the_line_that_calls_it(run, result):
    body = calling_back("print(sys.gettrace(), torch.ones(1).cos().ndim)")
    assert run(body).stdout == "None 1\n" * 6
    trace = result()
    line = f"job.py:{number_of('as_subclass', body)} in <module>"
    assert [line_at(trace, op) for op in trace.named("aten::cos")] == [line] * 2
    assert (marks(trace), trace.facts.get("lines")) == (["<module>"] * 2, None)


def test_a_debugger_that_starts_inside_a_librarys_module_stays(run):
    body = "debugger = lambda *event: None\n" + calling_back("if number == 3: sys.settrace(debugger)")
    try:
        assert run(body + "print(sys.gettrace() is debugger)").stdout == "True\n"
    finally:
        sys.settrace(None)


def test_the_line_goes_on_when_a_library_has_caught_the_users_error(run, result):
    before = """
        class Bare:
            def __getattr__(self, name):
                raise AttributeError(name)
    """
    run(job("hasattr(Bare(), 'size'), mark()", before))
    assert marks(result()) == ["<module>"] * 2


def test_lines_cover_the_steps_without_overlap_and_hold_no_folders(run, result, tmp_path):
    run(job("mark()"))
    trace = result()
    lines, steps = lines_of(trace), trace.named("ProfilerStep#")
    assert all(a["ts"] + a["dur"] == pytest.approx(b["ts"], abs=0.01) for a, b in pairwise(lines))
    assert lines[0]["ts"] <= steps[0]["ts"] < steps[-1]["ts"] + steps[-1]["dur"] <= lines[-1]["ts"] + lines[-1]["dur"]
    assert {line["name"].partition(":")[0] for line in lines} == {"job.py"}
    assert tmp_path.name not in trace.text


def test_lines_can_be_switched_off(run, result):
    run(job("mark()"), "--start 3 --no-lines job.py")
    assert (lines_of(result()), result().facts["options"]["lines"]) == ([], False)


def test_stacks_and_lines_go_together(run, result):
    run(job("mark()"), "--start 3 --steps 2 --stacks job.py")
    assert marks(result()) == ["<module>"] * 2
    assert result().named("nn.Module: Linear")


HOT_LOOPS = {
    "plain": "for i in range(30_000):\n    total += i",
    "with a call": "for i in range(30_000):\n    total = add(total, i)",
    "with a branch": "for i in range(30_000):\n    if i % 7:\n        total += i",
    "in a library": "for i in sorted(range(30_000), key=add): pass",
    "in a comprehension": "for i in [sum(add(i) for i in range(30_000))]: pass",
}


@pytest.mark.parametrize("loop", HOT_LOOPS.values(), ids=HOT_LOOPS)
def test_a_hot_loop_is_one_line_and_what_follows_is_exact(run, result, loop, monkeypatch):
    for limit in ("_CHEAP_NS", "_CHEAP_FACTOR"):  # however slow this machine is
        monkeypatch.setattr(f"capture.lines.log.{limit}", 10**9)
    # Before Python 3.12, lines may be missing until the loop is seen to have ended.
    wait = "" if HAS_MONITORING else "while not sys.gettrace() and 3 <= number <= 4: time.sleep(0.001)"
    body = job(f"total = 0\n{loop}\n{wait}\nmark()\nadd(mark())", "import time\ndef add(a, b=1):\n    return a + b\n")
    interval = sys.getswitchinterval()
    run(body)
    trace, first = result(), number_of("for i in", body)
    lines = lines_of(trace)
    assert len(lines) < 3_000
    for marked in trace.named("aten::neg")[::2]:
        before = [line["name"] for line in lines if line["ts"] < marked["ts"]]
        up_to_its_end = [name for name in before if int(name[7:].split()[0]) <= first + loop.count("\n")]
        assert up_to_its_end[-1] == f"job.py:{first} in <module>"
    assert marks(trace) == ["<module>"] * 4
    assert sys.getswitchinterval() == interval


def test_a_hot_loop_runs_untraced(run, monkeypatch):
    for limit in ("_CHEAP_NS", "_CHEAP_FACTOR"):
        monkeypatch.setattr(f"capture.lines.log.{limit}", 10**9)
    done = run(job("for i in range(30_000):\n    tracing = sys.gettrace()\nprint(tracing)"))
    assert done.stdout == "None\n" * 6


PAUSED = """
    import _thread, atexit, os, signal, time
    from _kinetoscope_capture.lines import log  # the launcher's own copy of the package
    log._CHEAP_NS = log._CHEAP_FACTOR = 10**9
    def say_state(*ignored):
        for _ in range(500):
            if _thread._count() > threads: time.sleep(0.01)
        print(round(sys.getswitchinterval(), 6), _thread._count() <= threads, flush=True)
        os._exit(0)
    def fork():
        global threads
        threads = _thread._count()  # a child goes on counting its parent's
        say_state() if not os.fork() else (os.wait(), os._exit(0))
    sys.setswitchinterval(0.003)
    threads = _thread._count()
    atexit.register(say_state)
    signal.signal(signal.SIGTERM, say_state)
"""
WAYS_OUT = {
    "error": ("1 / 0", 0.003),
    "fork": ("fork()", 0.003),
    "SIGTERM": ("signal.raise_signal(signal.SIGTERM)", 0.003),
    "window's end": ("model(x).sum().backward(), optimizer.step(), say_state()", 0.003),
    "the job's own interval": ("sys.setswitchinterval(0.0002), sys.exit()", 0.0002),
}


@pytest.mark.skipif(HAS_MONITORING, reason="only sys.settrace pauses")
@pytest.mark.parametrize(("way_out", "interval"), WAYS_OUT.values(), ids=WAYS_OUT)
def test_a_pause_leaves_no_thread_and_the_jobs_switch_interval(python, tmp_path, way_out, interval):
    step = f"while number == 3:\n    if sys.getswitchinterval() < 0.001: {way_out}"
    (tmp_path / "job.py").write_text(PRELUDE + job(step, PAUSED))
    assert python("-m", "capture", "--start", 3, "--steps", 1, "job.py").stdout == f"{interval} True\n"


INTERRUPTED = """
    import signal, time
    from _kinetoscope_capture.lines import log
    from _kinetoscope_capture.lines.pause import Pause
    log._CHEAP_NS = log._CHEAP_FACTOR = 10**9
    end = Pause.end
    def interrupted_end(pause):
        Pause.end = end
        end(pause)
        signal.raise_signal(signal.SIGINT)
    Pause.end = interrupted_end
"""


@pytest.mark.skipif(HAS_MONITORING, reason="only sys.settrace pauses")
def test_an_interrupt_as_a_pause_ends_reaches_the_job(python, tmp_path):
    step = """
        try:
            while number == 3 and sys.getswitchinterval() > 0.001: pass
            if number == 3:
                time.sleep(0.5)
                time.sleep(0.5)
        except KeyboardInterrupt:
            print("interrupted")
    """
    (tmp_path / "job.py").write_text(PRELUDE + job(step, INTERRUPTED))
    assert python("-m", "capture", "--start", 3, "--steps", 1, "job.py").stdout == "interrupted\n"


def test_ops_in_a_hot_loop_keep_their_line(run, result):
    step = """
        for i in range(20_000):
            total = i
            if i % 50 == 0:
                mark()
            if i % 5_000 == 0:
                mark()
    """
    run(job(step))
    assert len(marks(result())) == 2 * (400 + 4)


def test_too_many_lines_end_their_recording_and_say_so(run, result, monkeypatch):
    monkeypatch.setattr(recorder, "MOST_MOMENTS", 600)
    done = run(job("for _ in range(1_000):\n    mark()"), "--start 1 --steps 2 job.py")
    assert "the lines of your code are not all recorded: the job ran more than 600" in done.stderr
    trace = result()
    assert "600" in trace.facts["lines"]["ended_early"]
    assert line_at(trace, trace.named("aten::neg")[0]) is not None
    assert line_at(trace, trace.named("aten::neg")[-1]) is None


def test_nothing_is_left_behind(tmp_path, net, x):
    callbacks = list(gc.callbacks)
    for _ in range(2):
        capture.trace(lambda: net(x), tmp_path, warmup=1)
        assert (sys.gettrace(), sys._getframe().f_trace, gc.callbacks) == (None, None, callbacks)
        assert not HAS_MONITORING or [sys.monitoring.get_tool(tool) for tool in (3, 4)] == [None, None]


def test_a_second_window_sees_the_same_code(tmp_path, net, x, read):
    for _ in range(2):
        trace = read(capture.trace(lambda: net(x), tmp_path, warmup=1))
        assert line_at(trace, trace.named("aten::layer_norm")[0]).startswith("tests/capture/conftest.py:")


DEBUGGER = """
    seen = []
    def debugger(frame, event, argument):
        if frame.f_code.co_name == "visited":
            seen.append(event)
            return debugger
    def visited():
        return mark()
"""


@pytest.mark.parametrize("attached_in", [0, 4])
def test_a_debugger_misses_nothing(run, result, attached_in):
    step = f"if number == {attached_in}: sys.settrace(debugger)\nvisited()"
    try:
        done = run(job(step, DEBUGGER) + "print(sys.gettrace() is debugger, seen)")
    finally:
        sys.settrace(None)
    assert done.stdout == f"True {['call', 'line', 'return'] * (6 - attached_in)}\n"
    trace = result()
    if HAS_MONITORING:
        assert marks(trace) == ["visited"] * 2
    else:
        assert "debugger" in done.stderr
        found = [line_at(trace, event) for event in trace.named("aten::neg")]
        assert [name and name.partition(" in ")[2] for name in found] == ["visited" if attached_in else None, None]


def test_a_forked_child_records_nothing(python, tmp_path):
    step = """
        if number == 3:
            if not (child := os.fork()):
                tool = hasattr(sys, "monitoring") and sys.monitoring.get_tool(4)
                ours = [callback for callback in gc.callbacks if "Collections" in repr(callback)]
                os._exit(bool(sys.gettrace() or tool or ours))
            print(os.waitpid(child, 0)[1])
    """
    (tmp_path / "job.py").write_text(PRELUDE + job(step, "import gc, os\n"))
    assert python("-m", "capture", "--start", 3, "job.py").stdout == "0\n"


@pytest.mark.skipif(not HAS_MONITORING, reason="sys.settrace reaches only the loop's thread")
def test_another_thread_has_lines_of_its_own(run, result):
    before = "import threading\nids = []\ndef work():\n    ids.append(threading.get_native_id())\n"
    done = run(job("(thread := threading.Thread(target=work)).start()\nthread.join()", before) + "print(*ids[3:5])")
    threads = [line["args"]["line_thread"] for line in lines_of(result()) if line["name"].endswith(" in work")]
    assert threads == list(map(int, done.stdout.split()))


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_compiled_code_is_on_the_line_that_calls_it_and_compiles_no_more(run, result):
    before = """
        import gc, io
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        @torch.compiler.disable
        def eager():
            mark()
        @torch.compile(backend="aot_eager")
        def compiled(x):
            x = x.cos()
            eager()
            torch.cuda.empty_cache()
            torch.save(x, io.BytesIO())
            gc.collect(0)
            return x.sin()
    """
    body = job("compiled(x), mark()\nprint(torch._dynamo.utils.counters['frames']['total'])", before)
    assert len(set(run(body).stdout.split()[:5])) == 1  # up to the window's end
    trace = result()
    assert marks(trace) == ["eager", "<module>"] * 2
    ops = trace.named("aten::cos") + trace.named("aten::sin")
    assert [line_at(trace, op) for op in ops] == [f"job.py:{number_of('compiled(x),', body)} in <module>"] * 4


@pytest.mark.parametrize("start", [1, 3], ids=["in the window", "before it"])
def test_a_compiled_optimizer_compiles_once(tmp_path, net, x, start):
    torch._dynamo.reset()
    step, counts = torch.compile(torch.optim.AdamW(net.parameters()).step, backend="eager"), []
    with capture.Window(tmp_path, model=net, start=start, steps=2) as window:
        for _ in range(7):
            net(x).sum().backward()
            step()
            counts.append(compilations())
            window.step()
    torch._dynamo.reset()
    assert len(set(counts)) == 1


def test_analyze_reads_them_also_after_a_merge(run, python, tmp_path):
    pytest.importorskip("polars")
    from analyze.read.reader import read_trace

    body = job("mark()")
    run(body)
    path = tmp_path / "traces" / "trace.pt.trace.json.gz"
    python("-m", "analyze", "merge", path, "-o", "merged.json")
    for trace in map(read_trace, (path, tmp_path / "merged.json")):
        op = trace.ops.filter(trace.name() == "aten::neg").row(0, named=True)
        lines = trace.lines.filter(thread=op["thread"]).select(trace.name(), "start", "end").rows()
        holding = [name for name, start, end in lines if start <= op["start"] < end]
        assert (holding, trace.notices) == ([f"job.py:{number_of('    mark()', body)} in <module>"], [])
