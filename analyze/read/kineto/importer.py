"""Read a Kineto trace, and say what was wrong with it."""

import re
from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from analyze.model.errors import UnreadableError
from analyze.model.notices import Notice, notice
from analyze.model.trace import Trace
from analyze.model.words import counted, number
from analyze.read.kineto import refusals
from analyze.read.kineto.document import Document
from analyze.read.kineto.header import CAPTURE_KEY, header_keys, header_of
from analyze.read.kineto.memory_facts import census_of
from analyze.read.kineto.tables import TableBuilder
from analyze.read.processes import cores
from analyze.read.sanity import Faults
from analyze.read.source import Source

# An object that is no binary file's first byte by chance, or a list of objects.
_JSON_START = re.compile(rb'\{(?![^"]{0,64}[\x00-\x08])|\[\s*(?:[{\]]|\Z)')
_TRACE_KEY = re.compile(rb'"(traceEvents|deviceProperties|ph)"')
_LONGEST_LIST = 300  # characters of unknown categories in a warning


def recognises(start: bytes) -> bool:
    return bool(_JSON_START.match(start))


def holds_events(start: bytes) -> bool:
    return bool(_TRACE_KEY.search(start))


def read(blocks: Iterator[bytes], source: Source, jobs: int | None) -> tuple[Trace, Faults]:
    document, builder = Document(blocks, jobs or cores()), TableBuilder()
    try:
        for chunk in document.decoded():
            builder.add(chunk.events)
    except UnreadableError as error:
        raise source.damage_error() or error from None
    is_whole = document.is_whole
    keys, header_is_sound = header_keys(document.head, document.closed_tail)
    header = header_of(keys)

    notices = []
    if source.damage:
        notices.append(notice("truncated", f"The compressed stream {source.damage}."))
    elif not is_whole:
        notices.append(notice("truncated", "The file ends early."))
    elif header.is_cut:
        notices.append(notice("truncated", "It was merged from a file that ends early."))
    notices += _syntax_notices(document, header_was_repaired=is_whole and not header_is_sound)
    notices += _unknown_notices(builder.unknown)
    if header.newer_format:
        notices.append(notice("newer_format", "A newer release of capture wrote this trace."))

    census = census_of(keys.get(CAPTURE_KEY))
    trace = builder.finish(replace(header, is_cut=header.is_cut or not document.closed), census, notices)
    has_host = any(table.height for table in (trace.ops, trace.ranges, trace.calls, trace.frames))
    if not (has_host or trace.gpu.height or builder.unknown or is_whole):
        raise UnreadableError("it ends before its first whole event. Copy or record it again.")
    refusals.refuse_by_categories(builder.unknown, has_host, trace.gpu.height > 0)
    if trace.gpu.is_empty():
        refusals.refuse_unread_device(builder.events_of_other_processes(), trace.ops.height)
    return trace, Counter({"end records with no begin, left out": builder.unopened_ends})


def _syntax_notices(document: Document, header_was_repaired: bool) -> list[Notice]:
    faults = []
    if document.repaired:
        faults.append(f"{counted(document.repaired, 'place')} repaired")
    if document.lost:
        faults.append(f"{counted(document.lost, 'event')} beyond repair and MISSING from every figure")
    if header_was_repaired:
        faults.append("header repaired")
    return [notice("invalid_json", f"Broken JSON: {', '.join(faults)}.")] if faults else []


def _unknown_notices(unknown: Counter[str]) -> list[Notice]:
    if not unknown:
        return []
    kinds = ", ".join(f"{number(count)} {name or 'with no category'}" for name, count in sorted(unknown.items()))
    return [notice("unknown_events", f"Events of a kind that we do not read: {kinds[:_LONGEST_LIST]}.")]
