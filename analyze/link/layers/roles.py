"""Spell a run of work as text, one letter per op, so that structure can be found with string tools."""

import re

GEMM, BATCHED, ATTENTION, CONV, CONV_1D = "G", "B", "A", "C", "c"
NORM, ADD, ACTIVATION, SOFTMAX, EMBEDDING, SCAN, TOP_K, POOL = "N", "+", "a", "s", "e", "m", "k", "p"
LOSS = "L"
PRODUCTS = GEMM + BATCHED
HEAVY = PRODUCTS + ATTENTION + CONV + CONV_1D
_LOOKUP = "(?<!rotary_)embedding"
_BY_NAME = (
    (SCAN, r"(?i)selective_scan|chunk_scan|state_update|mamba|causal_conv1d|delta_rule|wkv|aten::cumsum"),
    (TOP_K, r"(?i)topk|top_k|routing|sort|histc|bincount|argmax|one_hot"),
    (LOSS, r"nll_loss|cross_entropy"),
    (SOFTMAX, r"(?i)^(?!.*log_?softmax).*softmax"),
    (
        ACTIVATION,
        r"(?i)gelu|silu|relu|swiglu|geglu|act_and_mul|clamp_min|mish|hardswish|_activation|tanh|^ .*clamp_scalar",
    ),
    (NORM, r"rsqrt"),
    (POOL, r"(?i)pool"),
    (ADD, r"^(?!.*OnSelf_add)(aten::add_? |.*Functor_add|.*triton_poi_fused(_\w+)?_add(_\d+)?$)"),
)


class Alphabet:
    """Work with no role gets a letter of its own, beyond ASCII."""

    def __init__(self) -> None:
        self._letters: dict[str, str] = {}

    def spell(self, unit: str | None, op: str | None, kernel: str, label: str) -> str:
        """`unit` is the outermost aten op; it and `op` are None where only the kernel is known."""
        if label == "attention":
            return ATTENTION
        if label == "convolution":
            return CONV_1D if unit == "aten::conv1d" else CONV
        if label == "gemm":
            batched = op is None or re.search("bmm|matmul|einsum", op)
            return (BATCHED if batched else GEMM) + ACTIVATION * (op == "aten::_addmm_activation")
        if re.search(_LOOKUP if op else f"{_LOOKUP}|indexSelect|_gather_kernel", unit or kernel):
            return EMBEDDING
        if label == "normalisation":
            return NORM
        if re.search("relu6|hardtanh", unit or ""):  # on a GPU they run as a plain clamp
            return ACTIVATION
        text = f"{op or ''} {kernel}"
        role = next((role for role, pattern in _BY_NAME if re.search(pattern, text)), None)
        name = re.sub(r"_\d+$", "", op or kernel)
        return role or self._letters.setdefault(name, chr(0x100 + len(self._letters) % 0xD000))


def without_false_adds(text: str) -> str:
    """In a convolutional network, an add before every norm is batch norm's counter and joins no residual stream."""
    are_counters = text.count(ADD + NORM) == text.count(NORM) and text.count(CONV) > count(text, PRODUCTS)
    return text.replace(ADD + NORM, f".{NORM}") if are_counters else text


def only(text: str, letters: str) -> str:
    return re.sub(f"[^{re.escape(letters)}]", "", text)


def count(text: str, letters: str) -> int:
    return sum(map(text.count, letters))
