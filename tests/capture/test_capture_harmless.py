"""A script prints the same, leaves the same files and ends the same with `capture` as with plain `python`."""

import os
import re
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends signals")]
ROOT = Path(__file__).resolve().parents[2]
# Steps 2 and 3 are traced. The optimizer is left out where it does not matter, as it takes seconds to import.
LOOP = """
import torch
class Net(torch.nn.Linear):
    pass
model = torch.nn.Sequential()
model.add_module("head", Net(2, 2))
def loop(each=lambda step: None):
    for step in range(6):
        each(step)
        model(torch.ones(2))
"""
# What capture and the profiler's libraries print themselves.
OWN_LINES = re.compile(r"^(capture: |  (read it|timeline):|(USDT|ERROR|WARNING|STAGE):\d|\[W\d).*\n", re.MULTILINE)

SCRIPTS = {
    "sets_its_environment_first": """
        import os, sys
        print("torch" in sys.modules, "click" in sys.modules, sorted(os.environ.items()))
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        {LOOP}
        loop()
        print(torch.get_num_threads(), "torch._dynamo" in sys.modules, sorted(os.environ))
    """,
    "looks_at_itself": """
        import os, sys
        print(sorted(globals()), __file__, __spec__, __package__, type(__loader__), type(__builtins__))
        print(sys.argv, sys.orig_argv, sys.path)
        os.mkdir("traces")
        os.chdir("traces")
        {LOOP}
        loop()
    """,
    "saves_after_its_last_line": """
        import atexit, threading
        {LOOP}
        def save(name):
            threading.main_thread().join() if name == "thread.pt" else None
            torch.save(model, name)
        threading.Thread(target=save, args=["thread.pt"]).start()
        atexit.register(save, "atexit.pt")
        unclosed = open("log", "w")
        unclosed.write("never flushed")
        loop()
    """,
    "has_its_own_excepthook": """
        import sys, traceback
        {LOOP}
        loop()
        sys.excepthook = lambda kind, error, frames: print(kind, traceback.format_tb(frames))
        raise BrokenPipeError(32, "Broken pipe")
    """,
    "fails_inside_a_module": """
        {LOOP}
        loop(lambda step: step == 3 and model(torch.ones(5)))
    """,
    "is_interrupted": """
        {LOOP}
        loop()
        raise KeyboardInterrupt
    """,
    "exits_with_a_message": """
        {LOOP}
        loop()
        raise SystemExit("no more data")
    """,
    "forks_children_that_exit": """
        import ctypes, os, signal, sys, warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")  # the profiler has a thread
        {LOOP}
        def fork(step):
            if not (child := os.fork()):
                signal.alarm(60)
                ctypes.CDLL(None).puts(b"from C")
                print("collects events:", torch.autograd._profiler_enabled(), model(torch.ones(2)).shape)
                sys.exit(step)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        loop(lambda step: step in (0, 3, 5) and fork(step))
    """,
    "starts_other_programs": """
        import os, pickle, subprocess, sys
        show = "import os, sys; print(sorted(os.environ.items()), sys.path, 'torch' in sys.modules)"
        own = dict(os.environ, PYTHONPATH="")
        subprocess.run([sys.executable, "-c", show])
        subprocess.run([sys.executable, "-c", show], env=own)
        pickle.loads(pickle.dumps(os.system))("env | sort")  # as `pool.map(os.system, ...)` does
        print(own, dict(os.environ), flush=True)
        {LOOP}
        loop()
    """,
    "becomes_another_program_in_the_window": """
        import os
        {LOOP}
        loop(lambda step: step == 3 and os.execvp("sh", ["sh", "-c", "echo $PYTHONPATH $_CAPTURE_JOB; exit 4"]))
    """,
    "starts_itself_again": """
        import os, sys
        if len(sys.argv) == 1:
            os.environ["PATH"] = f"/nowhere:{os.path.dirname(sys.executable)}"
            os.execvp(os.path.basename(sys.executable), [sys.executable, __file__, "again"])
        print(sorted(os.environ.items()))
        {LOOP}
        loop()
    """,
    "has_a_module_named_capture": """
        import pathlib
        pathlib.Path("capture.py").write_text("CAMERA = 1")
        import capture
        {LOOP}
        loop()
        print(capture.CAMERA)
    """,
    "logs_stderr_and_warns_once": """
        import sys, warnings
        {LOOP}
        sys.stderr = sys.stdout
        loop(lambda step: warnings.warn("once"))
    """,
    "has_a_signal_handler_that_raises": """
        import os, signal
        {LOOP}
        def stop(*_):
            raise TimeoutError
        signal.signal(signal.SIGTERM, stop)
        def in_backward(step):
            if step == 3:
                loss = model.head.weight.sum()
                loss.register_hook(lambda _: os.kill(os.getpid(), signal.SIGTERM))
                loss.backward()
        try:
            loop(in_backward)
        except TimeoutError:
            print("stopped")
    """,
    "compiles_after_capture_has_begun": """
        {LOOP}
        model = torch.compile(model, backend="eager", fullgraph=True)
        loop()
        from torch._dynamo.utils import counters
        print(dict(counters["frames"]), dict(counters["stats"]))
        kept = getattr(torch._dynamo.variables.nn_module, "unpatched_nn_module_call_impl", None)
        print(kept and kept.__code__.co_filename)
    """,
}


def outcome(folder, *arguments):
    """Both runs use one folder, so that paths are the same."""
    before = set(folder.rglob("*"))
    environment = {**os.environ, "OMP_NUM_THREADS": "2", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    files = {}
    for path in sorted(set(folder.rglob("*")) - before, reverse=True):
        if path.is_file():
            files[path.name] = path.stat().st_size
        (path.unlink if path.is_file() else path.rmdir)()
    return done.stdout, OWN_LINES.sub("", done.stderr), done.returncode, files


def assert_same(folder, *script):
    *plain, plain_files = outcome(folder, *script)
    *captured, files = outcome(folder, "-m", "capture", "--start", "2", "--steps", "2", *script)
    if sys.version_info < (3, 11):  # there a wrapper's frame cannot be taken out of a traceback
        captured[1] = re.sub(r'  File ".*patches\.py".*\n.*\n', "", captured[1])
    assert captured == plain
    assert files.pop("trace.pt.trace.json.gz") > 0
    assert files == plain_files


def written(body):
    return textwrap.dedent(body).replace("{LOOP}", LOOP)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_that(tmp_path, name):
    (tmp_path / "job.py").write_text(written(SCRIPTS[name]))
    assert_same(tmp_path, "./job.py")


@pytest.mark.parametrize("script", [["-m", "package"], ["package"], ["package.zip"]], ids=" ".join)
def test_other_ways_to_name_a_script(tmp_path, script):
    source = written("import sys\nprint(__file__, __spec__.name, sys.argv, sys.path)\n{LOOP}\nloop()\n1 / 0")
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "__main__.py").write_text(source)
    with zipfile.ZipFile(tmp_path / "package.zip", "w") as archive:
        archive.writestr("__main__.py", source)
    assert_same(tmp_path, *script, "--lr", "1")
