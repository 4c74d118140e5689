"""Read and link a trace, and answer questions about it, skipping what the cache already holds.

The stages are imported where they run, so that a cached answer does not pay for loading them.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from pkgutil import resolve_name
from threading import RLock
from typing import TYPE_CHECKING

from msgspec.structs import replace

from analyze.model.errors import AnalyzeError, UnreadableError
from analyze.model.linked import Linked
from analyze.model.options import STANDARD_INPUT, Options
from analyze.names.rules import ClassRule, load_rules
from analyze.report.model import Answer, Report
from analyze.run import files
from analyze.run.heap import trim_heap

if TYPE_CHECKING:
    from analyze.analysis.scope import Scope
    from analyze.link.graphs.nodes import Reference
    from analyze.model.wishes import Wishes
    from analyze.run.cache import TraceCache

Watch = Callable[[Path], AbstractContextManager[Callable[[int], None] | None]]


def unwatched(_: Path) -> AbstractContextManager[None]:
    return contextlib.nullcontext()


class TraceSource:
    """One trace with its options. It is read when an answer first needs it, and then kept for further questions."""

    def __init__(
        self, path: Path, options: Options, *, use_cache: bool = True, watch: Watch = unwatched, jobs: int | None = None
    ) -> None:
        self._path, self._options, self._watch, self._jobs = files.one_trace(path), options, watch, jobs
        self.title = files.label(self._path)
        self._rules = load_rules(options.rules) if options.rules else []
        self._others = files.graph_traces(self._path, options.graphs)
        self._cache: TraceCache | None = None
        if use_cache and self._path != STANDARD_INPUT:
            from analyze.run.cache import cache_for

            self._cache = cache_for([self._path, *self._others], [rule.key for rule in self._rules], options)
        self._scope: Scope | None = None
        self._was_read = False  # then the cache is unlikely to have answers, and asking a slow disk takes time
        self._lock = RLock()

    def answer(self, name: str, kind: type[Answer], *arguments: object) -> Answer:
        """What the function `name`, as "module:function" under analyze.analysis, gives for the trace's scope."""
        if self._cache and not self._was_read and (known := self._cache.load(kind, name, *arguments)) is not None:
            return known
        scope = self.scope()
        with self._lock if scope.linked.is_huge else contextlib.nullcontext():
            found: Answer = resolve_name(f"analyze.analysis.{name}")(scope, *arguments)
        if scope.linked.is_huge:
            trim_heap()
        if self._cache:
            self._cache.store(found, name, *arguments)
        return found

    def whatif(self, wishes: "Wishes") -> Report:
        from analyze.analysis.whatif.report import check_wishes, whatif_report

        check_wishes(wishes)
        with self._naming_the_file():
            return whatif_report(self.scope(), wishes, self.title)

    def scope(self) -> "Scope":
        with self._lock, self._naming_the_file():
            if self._scope is None:
                linked = (self._cache and self._cache.load_linked()) or self._read()
                from analyze.analysis.selection import chosen_scope

                self._scope = chosen_scope(linked, self._options, self._rules)
                weakref.finalize(self, self._scope.forget).atexit = False
            return self._scope

    def _read(self) -> Linked:
        if self._cache and not self._cache.is_current():
            raise UnreadableError("it has changed or moved since it was loaded. Load it again.")
        linked = _link(self._path, self._others, self._rules, self._options, self._watch, self._jobs)
        if self._cache and self._cache.is_current():
            self._cache.store_linked(linked)
        else:
            self._cache = None
        self._was_read = True
        return linked

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except UnreadableError as error:
            raise AnalyzeError(f"{self._path}: {error}") from None


def _link(
    path: Path, others: list[Path], rules: list[ClassRule], options: Options, watch: Watch, jobs: int | None
) -> Linked:
    from analyze.link.linker import link
    from analyze.names.interpret import interpret
    from analyze.read.reader import read_trace

    with watch(path) as progress:
        # In a list, so that linking holds the only reference and can let go of the largest table.
        traces = [interpret(read_trace(path, progress=progress, jobs=jobs))]
        references: list[Reference] = []
        if (traces[0].calls["kind"] == "graph_launch").any():
            from analyze.run.references import find_references

            references, notices = find_references(traces[0], others, options, rules, jobs)
            traces[0] = replace(traces[0], notices=[*traces[0].notices, *notices])
        linked = link(traces.pop(), rules, options.layer_pattern, options.step_pattern, references)
    if linked.is_huge:
        trim_heap()
    return linked
