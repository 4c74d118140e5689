"""A file as blocks of UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import io
import json
import lzma
from collections.abc import Callable, Iterator
from typing import IO, Any

from analyze.model.errors import UnreadableError
from analyze.read import gunzip, limits

Progress = Callable[[int], None]

_SNIFF_BYTES = 512  # enough to identify a file's format: a tar archive's mark is the latest, at 257


class _Counted(io.RawIOBase):
    """Counts the bytes read, since a pipe has no position."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.count = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        length: int = self._file.readinto(buffer)  # type: ignore[attr-defined]  # every binary file has it
        self.count += length
        return length


class Source:
    """`damage` says why a compressed stream ended early, once the blocks are used up.

    `signature` is how the file begins before it is decoded, once the first block is read.
    """

    def __init__(self, file: IO[bytes], block_bytes: int, progress: Progress | None = None) -> None:
        self._raw = _Counted(file)
        self._block_bytes = block_bytes
        self._progress = progress
        self.damage: str | None = None
        self.signature = b""

    def blocks(self) -> Iterator[bytes]:
        blocks = self._unpacked()
        first = b""
        while len(first) < _SNIFF_BYTES and (block := next(blocks, b"")):
            first += block
        self.signature, encoding = first[:_SNIFF_BYTES], json.detect_encoding(first)
        if encoding.startswith("utf-8"):  # not decoded, so that stray bytes in names are repaired and counted
            yield first.removeprefix(codecs.BOM_UTF8)
            yield from blocks
            return
        decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
        yield decoder.decode(first).encode()
        for block in blocks:
            yield decoder.decode(block).encode()

    def damage_error(self) -> UnreadableError | None:
        """What to say of an unreadable file whose compression is to blame."""
        if self.damage is None:
            return None
        return UnreadableError(f"its compressed stream {self.damage}. Copy or record it again.")

    def _unpacked(self) -> Iterator[bytes]:
        read, errors = _decompressor(io.BufferedReader(self._raw))
        total = 0
        while not self.damage and (block := self._block(read, errors)):
            total += len(block)
            if total > max(limits.EXPANSION_GRACE_BYTES, limits.EXPANSION * self._raw.count):
                raise UnreadableError(
                    f"it expands to over {limits.EXPANSION} times its size, which no trace does. "
                    "If you trust it, unpack it and pass the plain file."
                )
            if self._progress:
                self._progress(self._raw.count)
            yield block

    def _block(self, read: Callable[[int], bytes], errors: tuple[type[Exception], ...]) -> bytes:
        # Gathered from short reads, so that a stream that breaks off loses nothing before the break.
        pieces, missing = [], self._block_bytes
        try:
            while missing > 0 and (piece := read(missing)):
                pieces.append(piece)
                missing -= len(piece)
        except errors as error:
            self.damage = "is cut short" if isinstance(error, EOFError) else f"is damaged ({error})"
        return b"".join(pieces)


def _decompressor(file: "io.BufferedReader[Any]") -> tuple[Callable[[int], bytes], tuple[type[Exception], ...]]:
    magic = file.peek(6)
    if magic.startswith(b"\x1f\x8b"):
        return gunzip.Gunzip(file).read, gunzip.ERRORS
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.LZMAFile(file).read1, (EOFError, lzma.LZMAError)
    if magic.startswith(b"BZh"):
        return bz2.BZ2File(file).read1, (EOFError, OSError)
    if magic.startswith(b"\x28\xb5\x2f\xfd") or magic[1:4] == b"\x2a\x4d\x18":  # a frame, or pzstd's skippable one
        import zstandard

        return zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True).read1, (zstandard.ZstdError,)
    return file.read, ()
