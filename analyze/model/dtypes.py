"""Element types as a trace spells them: C++ names on ops, ScalarType names on collectives, and Python's in metadata."""

_SHORT_NAMES = {
    "fp64": ("double", "float64"),
    "fp32": ("float", "float32"),
    "bf16": ("bfloat16",),
    "fp16": ("half", "float16"),
    "int64": ("long int", "long", "long long", "__int64", "int64"),
    "int32": ("int", "int32"),
    "int16": ("short int", "short", "int16"),
    "uint64": ("long unsigned int", "unsigned long", "uint64"),
    "uint32": ("unsigned int", "uint32"),
    "uint16": ("short unsigned int", "unsigned short", "uint16"),
    "complex128": ("complex<double>", "complexdouble", "complex128"),
    "complex64": ("complex<float>", "complexfloat", "complex64"),
    "complex32": ("complex<half>", "complexhalf"),
    "fp4": ("float4_e2m1fn_x2",),
    "int8": ("signed char", "char", "int8"),
    "uint8": ("unsigned char", "byte", "uint8"),
    "bool": ("bool",),
}
_BY_SPELLING = {spelling: short for short, spellings in _SHORT_NAMES.items() for spelling in spellings}
_BYTES = {"fp64": 8, "int64": 8, "fp32": 4, "int32": 4, "bf16": 2, "fp16": 2, "int16": 2}
_BYTES |= {"uint64": 8, "uint32": 4, "uint16": 2, "complex128": 16, "complex64": 8, "complex32": 4}
# A dtype that an op is passed is recorded as its number in c10::ScalarType.
_BY_NUMBER = {0: "uint8", 1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "fp16", 6: "fp32", 7: "fp64", 15: "bf16"}
_BY_NUMBER |= dict.fromkeys((23, 24, 25, 26), "fp8")
_COMPLEX = ("complex128", "complex64", "complex32")
_FLOATING = ("fp64", "fp32", "bf16", "fp16", "fp8", "fp4")


def short_name(spelling: str) -> str | None:
    """None for arguments that are not tensors, and for types that we do not know."""
    bare = spelling.replace("c10::", "").rpartition("::")[2].lower()
    return "fp8" if bare.startswith("float8") else _BY_SPELLING.get(bare)


def numbered_type(number: int | None) -> str | None:
    """The short name of a dtype argument."""
    return None if number is None else _BY_NUMBER.get(number)


def element_bytes(spelling: str) -> int | None:
    short = short_name(spelling)
    return None if short is None else stored_bytes(short)


def stored_bytes(short: str) -> int:
    """Of one element, by its type's short name or by a precision."""
    return _BYTES.get("fp32" if short == "tf32" else short, 1)


def values_per_element(spelling: str) -> int:
    """An fp4 element is a byte that holds two values."""
    return 2 if short_name(spelling) == "fp4" else 1


def is_complex(spelling: str) -> bool:
    return short_name(spelling) in _COMPLEX


def is_floating(spelling: str) -> bool:
    return short_name(spelling) in _FLOATING
