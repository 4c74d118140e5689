"""What names say of a collective and of its process group."""

from math import prod

import polars as pl

from analyze.model.inputs import Inputs
from analyze.model.layout import LARGEST, Layout
from analyze.names.patterns import compiled, data_file, first_label

_PEER_POSITION = 2  # after the tensors and the group


# What one op or range shows of its collective. Null is for what it does not show.
SHOWN = Layout(
    collective=(pl.String, "its name"),
    bytes=(pl.Int64, "its size"),
    is_whole=(pl.Boolean, "the size covers the output too, which for a gather is the larger"),
    local_peer=(pl.Int64, "the other end of a send or receive, counted within the group"),
    elements=(pl.Int64, "those of its list of tensors, whose dtype the profiler does not record"),
)


def _label(table: str, name: str) -> str | None:
    return first_label(data_file("collectives")[table], [name])[0]


def _found(table: str, key: str, name: str) -> str | None:
    found = compiled(data_file("collectives")[table][key]).search(name)
    return found[found.lastindex or 0] if found else None


def read_call(name: str, is_range: bool, inputs: Inputs) -> tuple[object, ...]:
    """A row of `SHOWN`."""
    is_whole = _found("arguments", "has_output_first", name) is not None
    sizes = [inputs.size(0), inputs.size(1)] if is_whole else [inputs.size(at) for at in inputs.tensors()[:1]]
    listed = _listed_elements(inputs)
    size, elements = (count if count and count < LARGEST else None for count in (max(sizes, default=0), listed))
    peer = inputs.integer(_PEER_POSITION) if _found("arguments", "has_peer", name) else None
    return _found("name", "in_range" if is_range else "in_op", name), size, is_whole, peer, elements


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
