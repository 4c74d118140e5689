"""What names say of a collective and of its process group."""

from math import prod
from typing import NamedTuple

from analyze.model.inputs import Inputs
from analyze.names.patterns import compiled, data_file, first_label

_PEER_POSITION = 2  # after the tensors and the group


class HostCall(NamedTuple):
    """What one op or range shows of its collective. None is for what it does not show."""

    collective: str | None
    bytes: int | None
    is_whole: bool  # `bytes` covers the output too, which for a gather is the larger
    peer: int | None  # of a send or receive, counted within its group
    elements: int | None  # of a list of tensors, whose dtype the profiler does not record


def _label(table: str, name: str) -> str | None:
    return first_label(data_file("collectives")[table], [name])[0]


def _found(table: str, key: str, name: str) -> str | None:
    found = compiled(data_file("collectives")[table][key]).search(name)
    return found[found.lastindex or 0] if found else None


def read_call(name: str, is_range: bool, inputs: Inputs) -> HostCall:
    is_whole = _found("arguments", "has_output_first", name) is not None
    sizes = [inputs.size(0), inputs.size(1)] if is_whole else [inputs.size(at) for at in inputs.tensors()[:1]]
    return HostCall(
        collective=_found("name", "in_range" if is_range else "in_op", name),
        bytes=max(sizes, default=0) or None,
        is_whole=is_whole,
        peer=inputs.integer(_PEER_POSITION) if _found("arguments", "has_peer", name) else None,
        elements=_listed_elements(inputs),
    )


def _listed_elements(inputs: Inputs) -> int | None:
    shapes = inputs.dims[0] if inputs.dims and inputs.dtype(0) == "TensorList" else None
    if not isinstance(shapes, list):
        return None
    listed = Inputs(shapes, [], [])
    return sum(prod(listed.shape(position)) for position in range(len(shapes))) or None


def collective_in(kernel: str) -> str:
    """The kernel's own name, if that shows none."""
    found = _found("name", "in_kernel", kernel)
    return found.lower() if found else _label("kernel", kernel) or kernel


def is_message(collective: str) -> bool:
    return _found("name", "of_no_message", collective) is None


def is_batch(collective: str) -> bool:
    return _found("name", "of_batch", collective) is not None


def operation_of(collective: str) -> str | None:
    return _label("operation", collective)


def kind_of(collective: str) -> str | None:
    return _label("collective_kind", collective)


def role_of_kernel(name: str) -> str | None:
    return _label("role_of_kernel", name)


def role_of_group(description: str | None) -> str | None:
    return _label("role_of_group", description or "")


def can_run(backend: str | None, is_on_host: bool) -> bool:
    """Whether a group with this backend can run a collective there."""
    return not backend or _found("backend", "on_host" if is_on_host else "on_gpu", backend) is not None
