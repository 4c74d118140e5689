"""What a kernel's name says in words."""

from functools import lru_cache
from typing import NamedTuple

from analyze.names.patterns import compiled, searched

_LONGEST = 72  # leaves room for figures beside it in a terminal
_SHORTEST_WORD = 3  # letters; "mm" or "to" is in any long name
_PAIRS_REMEMBERED = 1 << 14  # more than a model has of kernels and ops

# A C++ function: perhaps a return type and namespaces, then its name, then its template and call arguments.
_FUNCTION = r"(?s)(?:std::enable_if<.*?>::type )?((?:\w+::)*)(\w+)([<(].*)?$"
_IDENTIFIER = r"\b[A-Za-z_]\w*\b(?!::)"  # but no namespace

# ATen's generic kernels apply a functor, which their template arguments name.
_APPLIES = r"elementwise|ElementwiseKernel|^reduce_kernel$|^multi_tensor_apply_kernel|^MultiTensorApplyKernel"
_FUNCTOR = r"\w+_(cuda|impl|kernel)|\w*Functor|\w+_functor$|launch_|\w+KernelImpl|\w+Ops?$"
# With these, a foreach op names its arithmetic in the next argument.
_ANY_OPERATION = r"(Unary|Binary|Ternary|Pointwise)Op\w*Functor"
_POINTWISE = {"multiplies": "addcmul", "divides": "addcdiv"}  # that one adds the result to a third tensor
# The entry points of CUTLASS, Composable Kernel, rocPRIM and cuBLAS, whose own names say nothing.
_ENTRY_POINTS = ("Kernel", "Kernel2", "device_kernel", "kernel", "globalKernel", "kentry", "trampoline_kernel")
# What only passes the work on, configures it, or is the type of its data.
_PLUMBING = [
    r"gpu_\w+|[AB]?UnaryFunctor|BinaryFunctor|ReduceOp|\w*elementwise_kernel\w*|\w+_launcher|apply|enable_\w+",
    r"\w*(Metadata|Params|_config|_selector|_arch|_type|_subalgo)\w*",
    r"(unsigned|signed|const|void|bool|char|short|int|long|float|double|half|true|false|Half|BFloat16|complex)",
    r"__\w+|\w+_t",
]
# CUTLASS has one class for many kinds of product or convolution, and the kind is among that one's arguments.
_KINDS = {"GroupProblemShape": "grouped", "Fprop": "fprop", "Dgrad": "dgrad", "Wgrad": "wgrad"}


class Function(NamedTuple):
    namespaces: str  # as in `at::native::`
    name: str
    arguments: str  # of the template and the call


def short_name(name: str) -> str:
    """The function without namespaces and arguments; a generic one gives way to the argument that does the work."""
    if name.startswith(("Memcpy", "Memset")):
        return name
    short = _what_it_does(function_of(name))
    return short if len(short) <= _LONGEST else short[: _LONGEST - 1] + "…"


def function_of(name: str) -> Function:
    """A name that is not C++ is all name."""
    if "_Z" in name and (prefix := compiled(r"(?:__nv_static_\w*?)?_ZN?L?(?=\d)").match(name)):
        from analyze.names.mangled import outline

        name = outline(searched(name[prefix.end() :])) or name
    name = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    parts = compiled(_FUNCTION).match(name)
    return Function(*parts.groups("")) if parts else Function("", name, "")


def identifiers(arguments: str) -> list[str]:
    """In their order, without namespaces and plumbing."""
    is_plumbing = compiled(_PLUMBING).fullmatch
    return [word for word in dict.fromkeys(compiled(_IDENTIFIER).findall(searched(arguments))) if not is_plumbing(word)]


@lru_cache(maxsize=_PAIRS_REMEMBERED)
def is_named_after(kernel: str, op: str) -> bool:
    """As `GeluCUDAKernelImpl` is after `aten::gelu`."""
    word = op.rpartition("::")[2].replace("_", "").lower().removeprefix("native")
    return len(word) >= _SHORTEST_WORD and word in kernel.replace("_", "").lower()


def _what_it_does(function: Function) -> str:
    if not function.arguments.startswith("<"):
        return function.name
    if function.name in _ENTRY_POINTS:
        return _entered(function)
    if compiled(_APPLIES).search(function.name) and (words := identifiers(function.arguments)):
        wrapper = "elementwise" if "elementwise" in function.name.lower() else function.name.removesuffix("_kernel")
        return f"{wrapper}<{_functor(words)}>"
    return function.name


def _functor(words: list[str]) -> str:
    """The first that is named like one, or else the first of all."""
    place = next((place for place, word in enumerate(words) if compiled(_FUNCTOR).match(word)), 0)
    functor, *rest = words[place:]
    if not rest or not compiled(_ANY_OPERATION).fullmatch(functor):
        return functor
    return _POINTWISE.get(rest[0], rest[0]) if functor.startswith("Pointwise") else rest[0]


def _entered(function: Function) -> str:
    """The class that an entry point runs. Where it has none, its namespace says most."""
    words = identifiers(function.arguments)
    if not words:
        spaces = [space for space in function.namespaces.split("::") if space not in ("", "impl", "detail")]
        return "_".join([*spaces[-1:], function.name])
    kind = next((f"{kind}_" for sign, kind in _KINDS.items() if sign in function.arguments), "")
    return words[0] if kind in words[0].lower() else kind + words[0]
