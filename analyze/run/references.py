"""Read and link the reference traces, which explain a trace's replayed graphs.

Each is linked as a trace of its own, which takes 50 to 80 ms however small it is. The cache keeps the result.
"""

from pathlib import Path

from msgspec.structs import replace

from analyze.link.graphs.captured import captured_calls, with_captured_events
from analyze.link.graphs.nodes import Reference
from analyze.link.linker import link
from analyze.model.errors import AnalyzeError, UnreadableError
from analyze.model.named import NamedTrace
from analyze.model.notices import Notice, notice
from analyze.model.options import Options
from analyze.names.interpret import interpret
from analyze.names.rules import ClassRule
from analyze.read.reader import read_packed_trace, read_trace
from analyze.run.files import without_folders


def find_references(
    trace: NamedTrace, paths: list[Path], options: Options, rules: list[ClassRule], jobs: int | None
) -> tuple[list[Reference], list[Notice]]:
    """The files, then the captures in the trace's header and among its events. Only --graphs must be readable."""
    references, notices = [], []

    def add(other: NamedTrace, *, number: int | None = None, is_given: bool = False) -> None:
        captured = captured_calls(other.calls, other.gpu)
        if captured.height or is_given:
            # Its frames would only take memory, and a folder can hold a hundred such traces.
            linked = link(with_captured_events(other, captured), rules, options.layer_pattern)
            references.append(Reference(replace(linked, frames=linked.frames.clear()), captured, number, is_given))

    for path in paths:
        try:
            other = interpret(read_trace(path, jobs=jobs))
        except AnalyzeError as error:
            if options.graphs:
                raise
            notices.append(
                notice("unreadable_trace", f"A graph's capture was passed over. {without_folders(error, path)}")
            )
            continue
        add(other, is_given=True)
    for number, text in trace.header.compiler.captures.items():
        try:
            add(interpret(replace(read_packed_trace(text), header=trace.header)), number=number)
        except UnreadableError as error:
            notices.append(
                notice("unreadable_trace", f"The capture of graph {number} in the header is damaged: {error}")
            )
    if (trace.calls["kind"] == "begin_capture").any():
        add(trace)
    return references, notices
