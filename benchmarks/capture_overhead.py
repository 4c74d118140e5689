"""How much each of capture's options lengthens a step, on a GPU.

    python benchmarks/capture_overhead.py [graphs | syncs | lines]

The model is the examples' GPT with 12 layers of width 768. A large batch keeps the GPU busy; with a small one the
host is the limit. Each setting is run in turn, several times over, and the table gives the medians.
With `graphs`, it measures what recording a CUDA graph's capture does to the replays before the window.
With `syncs`, it measures what recording waits does to those steps, and to steps that consist of waits.
With `lines`, it measures what recording the user's lines does to host-bound steps and to loops of plain Python. That
also runs without a GPU, on a model so narrow that its ops take next to no time.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "examples")]

from gpt import DEVICE, GPT, HEAD_SIZE, next_token_loss  # noqa: E402

import capture  # noqa: E402

BATCHES = {"GPU-bound": (16, 1024), "host-bound": (1, 128)}
SETTINGS = {
    "no shapes, ranges, memory": {"shapes": False, "modules": False, "memory": False},
    "shapes": {"modules": False, "memory": False},
    "shapes, ranges": {"memory": False},
    "and memory (default)": {},
    "default and stacks": {"stacks": True},
}
VOCABULARY, CPU_VOCABULARY = 32768, 64
START, STEPS, ROUNDS = 3, 5, 5
LINE_ROUNDS = 60  # the effect is smaller than the spread between windows
LOOP_TURNS = 200_000
WAITS = 256  # in a step of `syncs`
LONG_KERNEL_CYCLES = 200_000  # about 100 µs, so that the host stays ahead


def make_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, rows: int, length: int, vocabulary: int = VOCABULARY
) -> Callable[[], None]:
    tokens = torch.randint(vocabulary, (rows, length + 1), device=DEVICE)

    def step() -> None:
        next_token_loss(model, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def step_ms(step: Callable[[], None], window: capture.Window) -> float:
    """Wall time per step inside the window, to the end of the GPU's work."""
    with contextlib.redirect_stderr(io.StringIO()), window:
        for number in range(START + STEPS):
            if number == START:
                torch.cuda.synchronize()
                began = time.perf_counter()
            step()
            if number == START + STEPS - 1:
                torch.cuda.synchronize()
                took = time.perf_counter() - began
            window.step()
    return took / STEPS * 1e3


def as_graph(step: Callable[[], None]) -> tuple[Callable[[], None], float]:
    """The step's replay, and the seconds that its capture took."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(START):
            step()
    torch.cuda.synchronize()
    graph, began = torch.cuda.CUDAGraph(), time.perf_counter()
    with torch.cuda.graph(graph):
        step()
    return graph.replay, time.perf_counter() - began


def measure_graphs(model: GPT, steps: dict[str, Callable[[], None]]) -> None:
    def median_ms(step: Callable[[], None]) -> float:
        return statistics.median(step_ms(step, capture.Window()) for _ in range(ROUNDS))

    for graphs in (False, True):  # in this order, since the profiler leaves CUPTI attached
        print(f"\ngraphs={graphs}")
        with (
            tempfile.TemporaryDirectory() as out,
            contextlib.redirect_stderr(io.StringIO()),
            capture.Window(out, start=10**9, model=model, graphs=graphs),
        ):
            for name, step in steps.items():
                replay, took_s = as_graph(step)
                replayed, eager = median_ms(replay), median_ms(step)
                print(f"  {name:12}capture {took_s:5.2f} s, replayed {replayed:6.2f} ms, eager {eager:6.2f} ms")


def waiting_step(chains: int, cycles: int) -> Callable[[], None]:
    """Chains that are independent of each other. In each, two streams take turns, and each waits for the other."""
    pairs = [(torch.cuda.Stream(), torch.cuda.Stream()) for _ in range(chains)]

    def step() -> None:
        for turn in range(WAITS // chains):
            for pair in pairs:
                stream, other = pair[turn % 2], pair[1 - turn % 2]
                stream.wait_stream(other)
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(cycles)

    return step


def measure_syncs(steps: dict[str, Callable[[], None]]) -> None:
    steps = steps | {
        "waits, host-bound": waiting_step(1, 0),
        "waits, GPU-bound": waiting_step(1, LONG_KERNEL_CYCLES),
        "waits, 16 streams": waiting_step(8, 8 * LONG_KERNEL_CYCLES),
    }
    plain = {
        name: statistics.median(step_ms(step, capture.Window()) for _ in range(ROUNDS)) for name, step in steps.items()
    }
    for name, step in steps.items():
        times: dict[bool, list[float]] = {False: [], True: []}
        for _ in range(ROUNDS):
            for syncs, samples in times.items():
                with tempfile.TemporaryDirectory() as out:
                    samples.append(step_ms(step, capture.Window(out, start=START, steps=STEPS, syncs=syncs)))
        print(f"\n{name}: {plain[name]:.2f} ms with no profiler")
        for syncs, samples in times.items():
            print(f"  syncs={syncs!s:6}{statistics.median(samples):7.2f} ms ({min(samples):.2f} to {max(samples):.2f})")


def plain_loop() -> int:
    total = 0
    for number in range(LOOP_TURNS):
        total += number % 7
    return total


def loop_of_calls() -> int:
    def remainder(number: int) -> int:
        return number % 7

    total = 0
    for number in range(LOOP_TURNS):
        total += remainder(number)
    return total


def library_model(width: int, vocabulary: int) -> nn.Module:
    """As large as the GPT, with none of the user's code in it."""
    layer = nn.TransformerEncoderLayer(width, width // HEAD_SIZE, 4 * width, dropout=0, batch_first=True, bias=False)
    layers = nn.TransformerEncoder(layer, num_layers=12, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(vocabulary, width), layers, nn.Linear(width, vocabulary)).to(DEVICE)


def measure_lines() -> None:
    def traced_ms(step: Callable[[], object], **options: object) -> float:
        """The quickest traced step, as other work on the machine only ever adds time."""
        times = []

        def timed() -> None:
            began = time.perf_counter()
            step()
            times.append(time.perf_counter() - began)

        with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
            capture.trace(timed, out, warmup=2, calls=3, **options)
        return min(times[2:]) * 1e3

    on_gpu = torch.cuda.is_available()
    if on_gpu:
        model = GPT(layers=12, width=768, vocabulary=VOCABULARY, length=1024).to(DEVICE)
    else:
        torch.set_num_threads(1)
        model = GPT(layers=12, width=64, vocabulary=CPU_VOCABULARY, length=8)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = (*BATCHES["host-bound"], VOCABULARY) if on_gpu else (1, 8, CPU_VOCABULARY)
    library = library_model(model.embed.embedding_dim, batch[-1])
    steps = {
        "host-bound": (model, make_step(model, optimizer, *batch)),
        "library model": (library, make_step(library, torch.optim.AdamW(library.parameters(), fused=True), *batch)),
        "plain loop": (model, plain_loop),
        "loop of calls": (model, loop_of_calls),
    }
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}, Python {sys.version[:7]}")
    for name, (stepped, step) in steps.items():
        pairs = []
        for turn in range(LINE_ROUNDS):
            order = (False, True) if turn % 2 else (True, False)
            pairs.append({lines: traced_ms(step, model=stepped, lines=lines) for lines in order})
        low, middle, high = statistics.quantiles(pair[True] / pair[False] - 1 for pair in pairs)
        without = statistics.median(pair[False] for pair in pairs)
        print(f"  {name:14}{without:7.2f} ms without lines, {middle:+.1%} with (quartiles {low:+.1%}, {high:+.1%})")


def main() -> None:
    if sys.argv[1:] == ["lines"]:
        measure_lines()
        return
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU, and torch sees none")
    of_graphs = sys.argv[1:] == ["graphs"]
    model = GPT(layers=12, width=768, vocabulary=VOCABULARY, length=1024).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=of_graphs)
    steps = {name: make_step(model, optimizer, *batch) for name, batch in BATCHES.items()}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    if of_graphs:
        measure_graphs(model, steps)
        return
    if sys.argv[1:] == ["syncs"]:
        measure_syncs(steps)
        return

    # First, since the profiler leaves CUPTI attached to the process.
    plain = {
        name: statistics.median(step_ms(step, capture.Window()) for _ in range(3 * ROUNDS))
        for name, step in steps.items()
    }
    for name, step in steps.items():
        times: dict[str, list[float]] = {setting: [] for setting in [*SETTINGS, "after a window"]}
        sizes = {}
        for _ in range(ROUNDS):
            for setting, options in SETTINGS.items():
                with tempfile.TemporaryDirectory() as out:
                    window = capture.Window(
                        out, start=START, steps=STEPS, model=model, syncs=False, lines=False, **options
                    )
                    times[setting].append(step_ms(step, window))
                    sizes[setting] = f"{window.path.stat().st_size / STEPS / 1e3:.0f} kB per step"
            times["after a window"].append(step_ms(step, capture.Window()))
        print(f"\n{name}: {plain[name]:.2f} ms with no profiler")
        for setting, samples in times.items():
            median, spread = statistics.median(samples), f"({min(samples):.2f} to {max(samples):.2f})"
            print(
                f"  {setting:26}{median:7.2f} ms {spread:18}{median / plain[name] - 1:+7.1%}  {sizes.get(setting, '')}"
            )

    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stderr(io.StringIO()):
        for state, window in {"disabled": capture.Window(), "waiting": capture.Window(out, start=10**9)}.items():
            with window:
                print(f"step() of a {state} window: {timeit.timeit(window.step, number=10_000) * 100:.2f} µs")


if __name__ == "__main__":
    main()
