"""The letters that work is spelled in, and the pieces that patterns over them are built from."""

import re

from analyze.names.purposes import family_of

GEMM = "G"
BATCHED = "B"  # a batched GEMM, or one known only by its kernel, which may be batched
ATTENTION = "A"  # a fused one
CONV = "C"
CONV_1D = "c"
NORM = "N"
ADD = "+"  # of two tensors, as when a block joins the residual stream
ACTIVATION = "a"
SOFTMAX = "s"
EMBEDDING = "e"  # or, known only by its kernel, any lookup
SCAN = "m"  # the recurrence of a state-space layer, as in Mamba
ROUTER = "k"  # top-k, or the sorting and counting around it
POOL = "p"
LOSS = "L"
COUNTER = "."  # an add that only counts batches

PRODUCTS = GEMM + BATCHED
CONVS = CONV + CONV_1D
HEAVY = PRODUCTS + ATTENTION + CONVS  # all matrix work

_LETTERS_OF_PURPOSE = {
    "gemm": GEMM,
    "gemm_with_activation": GEMM + ACTIVATION,
    "batched_gemm": BATCHED,
    "gemm_by_name": BATCHED,
    "attention": ATTENTION,
    "convolution": CONV,
    "sequence_convolution": CONV_1D,
    "norm": NORM,
    "residual_add": ADD,
    "activation": ACTIVATION,
    "softmax": SOFTMAX,
    "embedding": EMBEDDING,
    "embedding_with_norm": EMBEDDING + NORM,
    "gather": EMBEDDING,
    "scan": SCAN,
    "routing": ROUTER,
    "choice": ROUTER,
    "sort": ROUTER,
    "pool": POOL,
    "loss": LOSS,
}
# Other work gets letters from beyond Latin-1, short of the surrogates.
_FIRST_SPARE, _SPARE_COUNT = 0x100, 0xD000


class Alphabet:
    """Work with no letter in the legend gets one for each name, so that it still shows which places are alike."""

    def __init__(self) -> None:
        self._spare: dict[str, str] = {}

    def spell(self, purpose: str | None, name: str) -> str:
        if purpose in _LETTERS_OF_PURPOSE:
            return _LETTERS_OF_PURPOSE[purpose]
        return self._spare.setdefault(family_of(name), chr(_FIRST_SPARE + len(self._spare) % _SPARE_COUNT))


def one_of(letters: str) -> str:
    """A pattern for one op that is any of these."""
    return f"[{re.escape(letters)}]"


def none_of(letters: str) -> str:
    """A pattern for one op that is anything else."""
    return f"[^{re.escape(letters)}]"


def run_without(letters: str) -> str:
    """A pattern for as many ops as there are before any of these, perhaps none."""
    return f"{none_of(letters)}*"


def followed_by(pattern: str) -> str:
    return f"(?={pattern})"


def only(text: str, letters: str) -> str:
    """The text with all other letters left out."""
    return "".join([letter for letter in text if letter in letters])


def count(text: str, letters: str) -> int:
    return sum(map(text.count, letters))
