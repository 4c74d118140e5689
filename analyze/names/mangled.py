"""The words of a mangled C++ name. The profiler leaves a name so when it is too long or too new for its demangler."""

import re

# In the Itanium ABI an identifier starts with its length. The other digits are values, or refer to earlier parts.
_PART = re.compile(
    r"L[a-z]n?(?P<value>\d+)E"
    r"|(?P<type>DF16b|DF16_|Dh|(?<=I)[fd])"
    r"|[ST][0-9A-Z]{0,3}_"
    r"|\d+E(?![a-z]{2})"  # the value of an enum
    r"|(?P<length>\d{1,3})"
)
_TYPES = {"DF16b": "bfloat16_t", "DF16_": "half", "Dh": "half", "f": "float", "d": "double"}


def outline(mangled: str) -> str:
    """As `space::function<space::Type, 128, float>`: its identifiers and values in order, without their nesting.

    `mangled` starts at the length of its first identifier. With none, the outline is empty.
    """
    words: list[list[str]] = []  # each with its namespaces
    at, identifier_end = 0, None
    while part := _PART.search(mangled, at):
        at = part.end()
        if part["length"]:
            if part.start() != identifier_end:
                words.append([])
            at = identifier_end = at + int(part["length"])
            words[-1].append(mangled[part.end() : at])
        elif part["value"] or part["type"]:
            words.append([part["value"] or _TYPES[part["type"]]])
    function, *arguments = ["::".join(word) for word in words] or [""]
    return function and f"{function}<{', '.join(arguments)}>"
