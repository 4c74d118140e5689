"""What tells kernels apart that have one short name: their type, variant, tile or size."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from analyze.model.words import shortened
from analyze.names.kernel_names import Function, function_of, identifiers
from analyze.names.patterns import compiled, searched

GEMM_CODE_NAME = "^(nvjet|Cijk)_"  # cuBLAS and rocBLAS call their matrix products so
_MOST_WORDS = 2  # a type and a size, say; more would crowd out the name
_LONGEST_WORD = 24
_TYPES = {
    "fp8": r"\w*(?:[Ff]loat8|fp8|e4m3|e5m2)\w*",
    "bf16": r"\w*[Bb][Ff]loat16\w*",
    "fp16": r"Half|_*half\w*",
    "tf32": r"tfloat32_t",
    "fp32": r"float",
    "fp64": r"double",
    "int64": r"long",
    "bool": r"bool",
    "opaque": r"OpaqueType",  # what only moves data knows only its size, and the types after it are of indices
}
_TILE = r"\b(16|32|64|128|192|256)\W+(?:cute::C<)?(\d{2,3})\W+(?:cute::C<)?(8|\d{2,3})\b"


def marks_of(names: list[str]) -> list[str]:
    """The words that tell each from the others, the most telling first."""
    functions = [function_of(searched(name)) for name in names]
    marks: list[tuple[str, ...]] = [()] * len(names)
    for describe in _DIFFERENCES:
        groups = defaultdict(list)
        for place, mark in enumerate(marks):
            groups[mark].append(place)
        for mark, places in groups.items():
            if len(places) == 1 or len(mark) == _MOST_WORDS:
                continue
            words = describe([functions[place] for place in places])
            for place, word in zip(places, words, strict=True):
                if word and len(set(words)) > 1:
                    marks[place] += (shortened(word, _LONGEST_WORD),)
    return list(map(" ".join, marks))


def _types(functions: list[Function]) -> list[str]:
    """The first that each names, which is that of its data."""
    pattern = compiled("|".join(rf"\b(?P<{name}>{spellings})\b" for name, spellings in _TYPES.items()))
    return [(found and found.lastgroup) or "" for found in (pattern.search(one.arguments) for one in functions)]


def _variants(functions: list[Function]) -> list[str]:
    """ATen's plain elementwise kernel is the one for tensors that are not contiguous."""
    names = ("strided" if one.name.startswith("elementwise_kernel") else one.name for one in functions)
    return rarest_words([name.removesuffix("_elementwise_kernel").split("_") for name in names])


def _tiles(functions: list[Function]) -> list[str]:
    found = (compiled(_TILE).search(one.arguments) if "cutlass" in one.namespaces else None for one in functions)
    return ["x".join(tile.groups()) if tile else "" for tile in found]


def _classes(functions: list[Function]) -> list[str]:
    return rarest_words([[word for word in identifiers(one.arguments) if len(word) > 1] for one in functions])


def _sizes(functions: list[Function]) -> list[str]:
    """The first number that differs, such as the width of a vector. A 0 or a 1 is a switch, and says nothing."""
    numbers = [compiled(r"\b(?:[2-9]|\d{2,})\b").findall(one.arguments) for one in functions]
    return list(next((column for column in zip(*numbers, strict=False) if len(set(column)) > 1), [""] * len(numbers)))


_DIFFERENCES: tuple[Callable[[list[Function]], list[str]], ...] = (_types, _variants, _tiles, _classes, _sizes)


def rarest_words(words: Sequence[Sequence[str]]) -> list[str]:
    """Of each list, the word that the fewest others have; empty if all have all of its words."""
    holders = Counter(word for own in words for word in set(own))
    return [
        min((word for word in own if holders[word] < len(words)), key=holders.__getitem__, default="") for own in words
    ]
