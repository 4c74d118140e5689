"""A file as blocks of UTF-8, whatever its compression and encoding."""

import bz2
import codecs
import io
import lzma
from collections.abc import Callable, Iterator
from typing import IO, Any

from analyze.model.errors import UnreadableError
from analyze.read import gunzip, limits

Progress = Callable[[int], None]

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SNIFF_BYTES = 512  # enough to tell a file's format: a tar archive's mark is the latest, at 257


class _Counted(io.RawIOBase):
    """Counts the bytes read, which a pipe cannot tell."""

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
    """`damage` says why a compressed stream ended early, once the blocks are used up."""

    def __init__(self, file: IO[bytes], block_bytes: int, progress: Progress | None = None) -> None:
        self._raw = _Counted(file)
        self._block_bytes = block_bytes
        self._progress = progress
        self.damage: str | None = None

    def blocks(self) -> Iterator[bytes]:
        blocks = self._unpacked()
        first = b""
        while len(first) < _SNIFF_BYTES and (block := next(blocks, b"")):
            first += block
        encoding = _wide_encoding(first)
        if encoding is None:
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
        parts, missing = [], self._block_bytes
        try:
            while missing > 0 and (part := read(missing)):
                parts.append(part)
                missing -= len(part)
        except errors as error:
            self.damage = "is cut short" if isinstance(error, EOFError) else f"is damaged ({error})"
        return b"".join(parts)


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


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    # JSON starts with ASCII, so without a mark every other byte of UTF-16 is 0.
    is_zero = [byte == 0 for byte in start[:4]]
    if is_zero == [False, True, False, True]:
        return "utf-16-le"
    return "utf-16-be" if is_zero == [True, False, True, False] else None
