"""Record the sample traces again, on a GPU. Needs torch, click and transformers, but no install of this project.

python examples/record_samples.py sample_traces [NAME ...]

With names, such as slow_step, only those are recorded.
"""

import getpass
import gzip
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
LIMIT_BYTES = 6_000_000
CAPTURE = "-m capture --out {out}"
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
COMMANDS = {
    "train": ["examples/train.py {out}"],
    "moe": ["examples/moe.py experts {out}", "examples/moe.py padding {out}"],
    "scaling": ["examples/moe.py lengths {out}/scaling"],
    "attention": ["examples/attention.py {out}"],
    "generate": [CAPTURE + " --label generate_stacks --stacks --steps 2 --tokens-per-step 1 examples/generate.py"],
    "ranks": [f"{TORCHRUN} {CAPTURE}/ranks --label ddp --ranks all --tokens-per-step 4096 examples/ddp.py"],
    "decoder": [
        f"{CAPTURE} --label decoder_{name} --steps 2 --tokens-per-step 4096 examples/decoder.py {mode}"
        for name, mode in [("eager", "eager"), ("compiled", "default"), ("reduce_overhead", "reduce-overhead")]
    ],
    "live_figures": ["examples/live_figures.py {out}/live_figures.json"],
    "slow_step": [
        CAPTURE + " --label slow_step examples/slow_step.py",
        CAPTURE + " --label slow_step_fixed examples/slow_step.py --fixed",
    ],
    "out_of_memory": [CAPTURE + " --label out_of_memory examples/out_of_memory.py"],
    "out_of_memory_fixed": [
        CAPTURE + " --label out_of_memory_fixed --steps 1 examples/out_of_memory.py --chunked-loss"
    ],
    "slow_server": [
        "examples/slow_server.py {out}",
        "examples/slow_server.py {out} --static",
    ],
    "slow_rank": [f"{TORCHRUN} {CAPTURE}/slow_rank --ranks all examples/ddp.py"],
}
MEANT_TO_FAIL = {"out_of_memory"}


def record(name: str, out: Path, cache: Path) -> None:
    environment = {key: value for key, value in os.environ.items() if not key.startswith("CAPTURE_")}
    environment |= {"PYTHONPATH": str(ROOT), "TORCHINDUCTOR_CACHE_DIR": str(cache)}
    for command in COMMANDS[name]:
        print("python", command, flush=True)
        arguments = [word.format(out=out) for word in command.split()]
        status = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode
        if (status != 0) != (name in MEANT_TO_FAIL):
            sys.exit(f"{name} ended with the unexpected status {status}; the samples were left as they were")


def anonymise(trace: Path, cache: Path) -> None:
    """Cut this machine's folders from stack frames and compiled kernels' file names, and check that nothing is left."""
    text = gzip.decompress(trace.read_bytes()).decode()
    for folder in (cache, sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), ROOT):
        text = text.replace(f"{folder}/", "")
    names = "|".join(re.escape(name) for name in (socket.gethostname(), getpass.getuser()))
    if found := re.search(rf'"/\w[^"]*|["/_@]({names})["/]', text):
        sys.exit(f"{trace.name} still names this machine, in {found[0]}; the samples were left as they were")
    trace.write_bytes(gzip.compress(text.encode(), mtime=0))


def main() -> None:
    names = sys.argv[2:] or list(COMMANDS)
    if len(sys.argv) < 2 or not set(names) <= set(COMMANDS):
        sys.exit(f"{__doc__}The names are {', '.join(COMMANDS)}.")
    if not torch.cuda.is_available():
        sys.exit("recording the samples needs a GPU, and torch sees none; the samples were left as they were")
    with tempfile.TemporaryDirectory() as scratch:
        out, cache = Path(scratch, "out"), Path(scratch, "inductor")
        for name in names:
            record(name, out, cache)
        (out / "sweep.csv").unlink(missing_ok=True)  # several sweeps share this folder, so it describes only the last
        traces = list(out.rglob("*.pt.trace.json.gz"))
        for trace in traces:
            anonymise(trace, cache)
        shutil.copytree(out, sys.argv[1], dirs_exist_ok=True)
        size = sum(trace.stat().st_size for trace in traces)
    print(f"{len(traces)} traces, {size:,} bytes")
    if size > LIMIT_BYTES:
        sys.exit(f"that is over {LIMIT_BYTES:,} bytes; shrink an example before you commit them")


if __name__ == "__main__":
    main()
