"""One case of a sweep, and the check that variants compute the same thing."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from .compiled.hooks import compiler_hooks
from .devices import gpus_in_use
from .paths import named_parameters
from .timing import begin_call

Key = TypeVar("Key", bound=str | float)

# Compiled CUDA graphs warm up on the first call, record on the second and replay from the third.
_CALLS_BEFORE_COMPARING = 3


@dataclass(frozen=True)
class Case:
    """A step to measure. The gradients of `model` and `inputs` are set to None before each call."""

    step: Callable[[], object]
    _: KW_ONLY
    model: nn.Module | None = None
    inputs: Sequence[torch.Tensor] = ()
    tokens_per_step: float | None = None
    samples_per_step: float | None = None


Build = Callable[[Key], "Case | Callable[[], object]"]


def build_case(build: Build[Key], key: Key) -> Case:
    built = build(key)
    if isinstance(built, Case):
        return built
    if not callable(built):
        raise TypeError(f"build({key!r}) returned {type(built).__name__}; return the step function, or a capture.Case")
    return Case(built)


def named_leaves(case: Case) -> dict[str, torch.Tensor]:
    inputs = {f"inputs[{index}]": tensor for index, tensor in enumerate(case.inputs)}
    return {**dict(named_parameters(case.model) if case.model is not None else ()), **inputs}


def check_variants(
    build: Build[Key], variants: Iterable[Key], *, rtol: float | None = None, atol: float | None = None
) -> None:
    """Raise AssertionError unless every variant gives the first one's outputs and gradients.

    All are built and run from the same random seed. The tolerances are those of `torch.testing.assert_close`.
    """
    keys = list(variants)
    if len(keys) < 2:
        raise ValueError(f"there is nothing to compare {keys} with; give two variants or more")
    expected = _outcome(build, keys[0])
    if expected["output"] is None and not expected["gradients"]:
        raise ValueError(
            f"{keys[0]!r} has no output and no gradients to compare; return the result from its step, "
            "or give its capture.Case a model or inputs"
        )
    for key in keys[1:]:
        actual = _outcome(build, key)
        try:
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, check_dtype=False)
        except AssertionError as error:
            raise AssertionError(f"variant {key!r} differs from {keys[0]!r}: {error}") from None


def _outcome(build: Build[Key], key: Key) -> dict[str, Any]:
    # A sweep that follows reuses the code that is compiled here.
    with compiler_hooks.in_use(), torch.random.fork_rng(devices=gpus_in_use()):
        torch.manual_seed(0)
        case = build_case(build, key)
        leaves = named_leaves(case)
        for _ in range(_CALLS_BEFORE_COMPARING):
            begin_call(leaves.values())
            torch.manual_seed(0)
            output = _on_host(case.step())
    gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return {"output": output, "gradients": _on_host(gradients)}


def _on_host(tensors: object) -> object:
    """A copy, since the next variant may share the model, and a graph replay overwrites its outputs."""
    if isinstance(tensors, torch.Tensor):
        return tensors.detach().to("cpu", copy=True)
    if isinstance(tensors, Mapping):
        return {key: _on_host(item) for key, item in tensors.items()}
    if isinstance(tensors, Sequence) and not isinstance(tensors, str):
        return [_on_host(item) for item in tensors]
    return tensors
