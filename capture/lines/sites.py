"""A number for each line of the user's code. Noting a number allocates nothing that the garbage collector counts."""

import itertools
import re
from collections.abc import Container
from types import CodeType, FrameType

from ..dynamo import call_uncompiled
from .project import Project

# A site is the base of its code plus its line. The base alone stands for entering or leaving that code.
NO_SITE = 0
LINES_PER_CODE = 1 << 32

# They are part of the line that runs them, as Python 3.12 itself has it for most.
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")
# Code that Dynamo rewrote keeps the user's file, but runs a whole graph under one of its lines.
_DYNAMOS_GLOBALS = ("__compiled_fn_", "__resume_at_")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+")


class Sites:
    def __init__(self) -> None:
        self.paths: dict[str, str | None] = {}  # by `co_filename`; None for a library's
        self.bases: dict[int, int] = {}  # by the `id` of code in the user's files, as equal code can be in two files
        self.codes: dict[int, CodeType] = {}  # by base
        self._kept: list[CodeType] = []  # so that each `id` stays its code's
        self._unused_bases = itertools.count(LINES_PER_CODE, LINES_PER_CODE)
        self._project = Project()

    def base_of(self, frame: FrameType) -> int:
        """NO_SITE unless the frame runs the user's code."""
        code = frame.f_code
        if self.paths.get(code.co_filename, "") is None:
            return NO_SITE
        base = self.bases.get(id(code))
        return call_uncompiled(self._add, frame) if base is None else base

    def innermost(self, frame: FrameType | None, passing: Container[int] = ()) -> int:
        """The site of the first of the user's frames from this one outwards, other than of the bases in `passing`."""
        while frame is not None:
            code = frame.f_code
            if self.paths.get(code.co_filename, "") is not None:  # this runs at every return, so it spares calls
                base = self.bases.get(id(code)) or self.base_of(frame)
                if base and base not in passing and (line := frame.f_lineno):
                    return base + line
            frame = frame.f_back
        return NO_SITE

    def is_users_file(self, filename: str, module: str) -> bool:
        if filename not in self.paths:
            self.paths[filename] = self._project.path_of(filename, module)
        return self.paths[filename] is not None

    def name(self, site: int) -> str:
        code = self.codes[base_of_site(site)]
        function = code.co_name
        while resumed := _RESUMED.fullmatch(function):
            function = resumed[1]
        return f"{self.paths[code.co_filename]}:{site % LINES_PER_CODE} in {function}"

    def _add(self, frame: FrameType) -> int:
        code = frame.f_code
        if not self.is_users_file(code.co_filename, str(frame.f_globals.get("__name__"))):
            return NO_SITE
        self._kept.append(code)
        base = NO_SITE
        if code.co_name not in _COMPREHENSIONS and not any(name.startswith(_DYNAMOS_GLOBALS) for name in code.co_names):
            base = next(self._unused_bases)
            self.codes[base] = code
        return self.bases.setdefault(id(code), base)  # another thread may have been faster


def base_of_site(site: int) -> int:
    return site - site % LINES_PER_CODE
