"""Fold the Python frames that only start the job, so that the model is at the top of a flame graph."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

_PYTHON_FRAME = re.compile(r"\(\d+\): |^<built-in ")
_NEARLY_ALL = 0.9  # of the outermost frame's time; below it, the stack branches in a way worth seeing
_FEWEST_TO_FOLD = 3  # frames; fewer take no room to speak of


class Stack(NamedTuple):
    frames: list[str]
    ns: int


def without_launchers(stacks: list[Stack]) -> tuple[list[Stack], dict[str, list[str]]]:
    """The stacks with each launcher as one frame, and for each such frame those that it stands for."""
    by_outermost: defaultdict[str, list[Stack]] = defaultdict(list)
    for stack in stacks:
        by_outermost[stack.frames[0]].append(stack)
    folded, hidden = [], {}
    for alike in by_outermost.values():
        launcher = _launcher(alike)
        if len(launcher) < _FEWEST_TO_FOLD:
            folded += alike
            continue
        name = f"{len(launcher)} outer frames, down to {launcher[-1]}"
        hidden[name] = launcher
        folded += [Stack([name, *frames[_shared(frames, launcher) :]], ns) for frames, ns in alike]
    return folded, hidden


def _launcher(stacks: list[Stack]) -> list[str]:
    """The run of Python frames that nearly all of these stacks' time goes through."""
    least_ns = _NEARLY_ALL * sum(stack.ns for stack in stacks)
    run: list[str] = []
    while stacks := [stack for stack in stacks if len(stack.frames) > len(run) + 1]:  # a last frame is the work itself
        times: Counter[str] = Counter()
        for frames, ns in stacks:
            times[frames[len(run)]] += ns
        name, ns = times.most_common(1)[0]
        if ns < least_ns or not _PYTHON_FRAME.search(name):
            break
        stacks = [stack for stack in stacks if stack.frames[len(run)] == name]
        run.append(name)
    return run


def _shared(frames: list[str], launcher: list[str]) -> int:
    pairs = list(zip(frames, launcher, strict=False))
    return next((depth for depth, (own, other) in enumerate(pairs) if own != other), len(pairs))
