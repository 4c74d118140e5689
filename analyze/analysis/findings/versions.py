"""Advice that depends on the version of torch that recorded the trace."""

from analyze.model.header import Header

# The releases from which each works on a GPU. All else that advice names is in torch 2.4.
_FLEX_ATTENTION = (2, 5)
EXPLICIT_PREFETCH = (2, 5)
SELECTIVE_CHECKPOINTING = (2, 5)
ASYNC_TENSOR_PARALLEL = (2, 5)
SKIPPED_GUARDS = (2, 6)
FUSED_ADAGRAD = (2, 9)
_ONE_ALLOCATOR_VARIABLE = (2, 11)  # 2.9 knows the new name, but ignores expandable_segments in it
_PUBLIC_GROUPED_MM = (2, 10)
_PRIVATE_GROUPED_MM = (2, 8)


def offered(header: Header, since: tuple[int, int], advice: str) -> str | None:
    """Advice that needs this release: None for an older torch, and with the release where the version is unknown."""
    release = header.torch_release
    if release is None:
        return f"{advice} (torch {since[0]}.{since[1]} or later)"
    return advice if release >= since else None


def allocator_variable(header: Header) -> str:
    """The older name works in every release, so it serves where the version is unknown."""
    release = header.torch_release
    return "PYTORCH_ALLOC_CONF" if release and release >= _ONE_ALLOCATOR_VARIABLE else "PYTORCH_CUDA_ALLOC_CONF"


def grouped_gemm(header: Header) -> str:
    release = header.torch_release
    if release is None:
        return "F.grouped_mm in torch 2.10 or later, torch._grouped_mm from 2.8"
    if release >= _PUBLIC_GROUPED_MM:
        return "F.grouped_mm"
    return "torch._grouped_mm" if release >= _PRIVATE_GROUPED_MM else "torch._grouped_mm, after an upgrade to torch 2.8"


def flex_attention(header: Header) -> str:
    return offered(header, _FLEX_ATTENTION, "flex_attention") or "flex_attention (after an upgrade to torch 2.5)"
