"""Inflate gzip so that a stream that breaks off still gives every byte before the break.

isal is about three times as fast as zlib, but its file class drops what it has buffered when it meets an error.
"""

import zlib
from typing import IO, Any

try:
    from isal import isal_zlib

    _library: Any = isal_zlib
except ImportError:  # it is not built for every machine
    _library = zlib

ERRORS = (EOFError, _library.error)
_GZIP_WINDOW = 31
_INPUT_BYTES = 1 << 16
_TRAILER_BYTES = 8


class Gunzip:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._member = _library.decompressobj(_GZIP_WINDOW)
        self._input = b""
        self._held = b""

    def read(self, most: int) -> bytes:
        while True:
            if self._member.eof:
                self._input = self._member.unused_data.lstrip(b"\0")
                while not self._input and (more := self._more()):
                    self._input = more.lstrip(b"\0")  # padding may follow a member
                if not self._input:
                    return b""
                self._member = _library.decompressobj(_GZIP_WINDOW)
            self._input = self._input or self._more()
            exhausted = not self._input
            data: bytes = self._member.decompress(self._input, most)
            self._input = self._member.unconsumed_tail
            if data:
                return data
            if exhausted and not self._member.eof:
                raise EOFError

    def _more(self) -> bytes:
        """The file's last bytes come alone, so that a wrong checksum is raised after the data and not in its place."""
        read = self._file.read(_INPUT_BYTES)
        data = self._held + read
        cut = len(data) - _TRAILER_BYTES if read and len(data) > _TRAILER_BYTES else len(data)
        self._held = data[cut:]
        return data[:cut]
