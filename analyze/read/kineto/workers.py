"""Decode chunks on several cores, in order."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from itertools import chain, islice

from analyze.read.kineto.chunk import Decoded, decode_chunk
from analyze.read.processes import Processes

_MOST_WORKERS = 4  # one reader cannot feed more
_CHUNKS_WORTH_WORKERS = 24  # fewer are decoded in less time than workers take to start
_CHUNKS_AHEAD = 6  # for each worker: enough to keep it busy, few enough to bound memory


def decode_ahead(chunks: Iterator[bytes], jobs: int) -> Generator[tuple[bytes, Decoded | None], None, None]:
    """Each chunk with its decoding, or with None where the caller has to decode it."""
    first = list(islice(chunks, _CHUNKS_WORTH_WORKERS if jobs > 1 else 0))
    count = min(jobs, _MOST_WORKERS) if len(first) == _CHUNKS_WORTH_WORKERS else 1
    chunks = chain(iter(first), chunks)
    del first
    if count < 2:
        yield from ((chunk, None) for chunk in chunks)
        return
    with Processes(count) as workers:
        pending: deque[tuple[bytes, Future[Decoded]]] = deque()
        for chunk in chunks:
            pending.append((chunk, workers.submit(decode_chunk, chunk)))
            if len(pending) > _CHUNKS_AHEAD * count:
                yield _awaited(*pending.popleft())
        yield from (_awaited(*entry) for entry in pending)


def _awaited(chunk: bytes, decoding: Future[Decoded]) -> tuple[bytes, Decoded | None]:
    """A worker's refusal is not final, since the chunk may have been cut in the wrong place."""
    return chunk, None if decoding.exception() else decoding.result()
