"""Repair one JSON value as the profiler's string formatting breaks it."""

import re
from collections import Counter
from collections.abc import Callable

import orjson

from analyze.model.errors import UnreadableError
from analyze.read import limits

_SPACE = re.compile(rb"\s*")
_SEPARATORS = re.compile(rb"[\s,]*")
_KEY = re.compile(rb'"([^"\n]*)"\s*:')
_ESCAPED_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"', re.S)
_BARE_WORD = re.compile(rb'[^,}\]\n"]*')
_LITERAL = re.compile(rb"true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d{1,2})?")
_CLOSES_MEMBER = re.compile(rb'"(?=[\s,]*\}|\s*,[\s,]*"[^"\n]*"\s*:|[ \t\r]*\n\s*"[^"\n]*"\s*:)')
_CLOSES_ITEM = re.compile(rb'"(?=\s*[,\]])')
_ATTEMPTS = 32  # ends to try for ambiguous strings; a real name has far fewer raw quotes


class _StuckError(Exception):
    pass


def repair(data: bytes, accept: Callable[[bytes, int], bool]) -> tuple[bytes, int] | None:
    """Valid JSON for the value that `data` starts with, and where it ends.

    A raw quote makes a string's end ambiguous. The nearest plausible end is tried first, then later ones,
    until `accept` agrees with the result and its end.
    """
    ends_to_skip: Counter[int] = Counter()
    for _ in range(_ATTEMPTS):
        repairer = _Repairer(data, ends_to_skip)
        try:
            text = repairer.value(_CLOSES_MEMBER, 0)
            if accept(text, repairer.at):
                return text, repairer.at
        except _StuckError:
            pass
        suspect = repairer.last_raw_string if repairer.last_raw_string is not None else repairer.last_string
        if suspect is None:
            return None
        ends_to_skip[suspect] += 1
    return None


class _Repairer:
    def __init__(self, data: bytes, ends_to_skip: Counter[int]) -> None:
        self._data = data
        self._ends_to_skip = ends_to_skip
        self.at = 0
        self.last_string: int | None = None
        self.last_raw_string: int | None = None

    def value(self, closes: re.Pattern[bytes], depth: int) -> bytes:
        if depth > limits.DEPTH:
            raise UnreadableError(limits.TOO_DEEP)
        self._take(_SPACE)
        if self._eat(b"{"):
            members = []
            while not self._closed_by(b"}"):
                key = _quoted(self._take(_KEY)[1])
                members.append(key + b":" + self.value(_CLOSES_MEMBER, depth + 1))
            return b"{" + b",".join(members) + b"}"
        if self._eat(b"["):
            items = []
            while not self._closed_by(b"]"):
                before = self.at
                items.append(self.value(_CLOSES_ITEM, depth + 1))
                if self.at == before:
                    raise _StuckError
            return b"[" + b",".join(items) + b"]"
        if self._data.startswith(b'"', self.at):
            return self._string(closes)
        word = self._take(_BARE_WORD)[0].strip()
        return word if _LITERAL.fullmatch(word) else b"null"

    def _string(self, closes: re.Pattern[bytes]) -> bytes:
        start = self.last_string = self.at
        skip = self._ends_to_skip[start]
        escaped = _ESCAPED_STRING.match(self._data, start)
        if escaped and not skip and closes.match(self._data, escaped.end() - 1):
            self.at = escaped.end()
            try:
                orjson.loads(escaped[0])
            except orjson.JSONDecodeError:
                return _quoted(escaped[0][1:-1])
            return escaped[0]
        self.last_raw_string = start
        for index, end in enumerate(closes.finditer(self._data, start + 1)):
            if index == skip:
                self.at = end.end()
                return _quoted(self._data[start + 1 : end.start()])
        raise _StuckError

    def _closed_by(self, bracket: bytes) -> bool:
        self._take(_SEPARATORS)
        return self._eat(bracket)

    def _eat(self, token: bytes) -> bool:
        found = self._data.startswith(token, self.at)
        self.at += found
        return found

    def _take(self, pattern: re.Pattern[bytes]) -> re.Match[bytes]:
        found = pattern.match(self._data, self.at)
        if not found:
            raise _StuckError
        self.at = found.end()
        return found


def _quoted(raw: bytes) -> bytes:
    return orjson.dumps(raw.decode(errors="replace"))
