"""Read, link and report, skipping what the cache already holds.

The stages are imported where they run, so that a cached answer does not pay for loading them.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from analyze.model.errors import AnalyzeError, UnreadableError
from analyze.model.excerpt import TraceExcerpt
from analyze.model.linked import Linked
from analyze.model.options import STANDARD_INPUT, Options
from analyze.model.wishes import Wishes
from analyze.names.rules import ClassRule, load_rules
from analyze.report.model import Report
from analyze.report.per_step import with_per_step
from analyze.run import cache, files
from analyze.run.heap import trim_heap

if TYPE_CHECKING:
    from analyze.analysis.compare.ranks.rank import Rank
    from analyze.link.graphs.nodes import Reference

Watch = Callable[[Path], AbstractContextManager[Callable[[int], None] | None]]


def unwatched(_: Path) -> AbstractContextManager[None]:
    return contextlib.nullcontext()


class TraceSource:
    """One trace with its options. Its tables are read when first needed, and then kept for further questions."""

    def __init__(
        self, path: Path, options: Options, *, use_cache: bool = True, watch: Watch = unwatched, jobs: int | None = None
    ) -> None:
        self._path, self._options, self._watch, self._jobs = files.one_trace(path), options, watch, jobs
        self._rules = load_rules(options.rules) if options.rules else []
        self._others = files.graph_traces(self._path, options.graphs)
        self._fingerprint = self._fingerprint_now() if use_cache and self._path != STANDARD_INPUT else None
        rule_keys = [rule.key for rule in self._rules]
        key = self._fingerprint, rule_keys, options.layer_pattern, options.step_pattern, options.graphs
        self._linked_entry, self._report_entry = cache.CacheEntry(*key), cache.CacheEntry(*key, options)
        self._title = files.label(self._path)
        self._linked: Linked | None = None

    def report(self) -> Report:
        if self._fingerprint and (report := self._report_entry.load_report(lambda: self._remade)):
            return with_per_step(titled(report, self._title))
        with ThreadPoolExecutor(1) as helper:  # packing and unpacking the cache release the GIL, so they overlap
            loading = helper.submit(self._cached)
            from analyze.analysis.single import trace_report

            cached = loading.result()
            linked = self._linked = cached or self._read()
            # A report from cached links is quick to make, and storing it would only slow this answer.
            is_stored = not cached and self._is_unchanged()
            storing = helper.submit(self._linked_entry.store_linked, linked) if is_stored else None
            if storing and linked.is_huge:
                storing.result()
            with self._naming_the_file():
                report = trace_report(linked, self._options, self._title, self._rules)
        if storing:
            storing.result()
            trim_heap()
            self._report_entry.store_report(report)
        return with_per_step(report)

    def whatif(self, wishes: Wishes) -> Report:
        from analyze.analysis.whatif.report import check_wishes, whatif_report

        check_wishes(wishes)
        linked = self.tables()
        with self._naming_the_file():
            return whatif_report(linked, self._options, wishes, self._title, self._rules)

    def rank(self) -> "Rank":
        from analyze.analysis.compare.ranks.reduction import reduced

        linked = self.tables()
        with self._naming_the_file():
            return reduced(linked, self._options, self._rules)

    def excerpt(self) -> TraceExcerpt:
        from analyze.analysis.excerpt import excerpt_of
        from analyze.analysis.serving.selection import chosen_scope

        linked, options = self.tables(), self._options
        with self._naming_the_file():
            scope = chosen_scope(linked, options, self._rules)
        return excerpt_of(scope, is_cut=options.steps is not None or options.iterations is not None)

    @cached_property
    def _remade(self) -> Report:
        from analyze.analysis.single import trace_report

        return trace_report(self.tables(), self._options, self._title, self._rules, advise=False)

    def tables(self) -> Linked:
        self._linked = self._linked or self._cached()
        if self._linked is None:
            self._linked = self._read()
            if self._is_unchanged():
                self._linked_entry.store_linked(self._linked)
        return self._linked

    def _fingerprint_now(self) -> str | None:
        return cache.fingerprint(self._path, *self._others)

    def _cached(self) -> Linked | None:
        return self._linked_entry.load_linked() if self._fingerprint else None

    def _read(self) -> Linked:
        with self._naming_the_file():
            return _link(self._path, self._others, self._rules, self._options, self._watch, self._jobs)

    def _is_unchanged(self) -> bool:
        """Whether the files are worth caching, and still as they were before they were read."""
        return self._fingerprint is not None and self._fingerprint == self._fingerprint_now()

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
    trim_heap()
    return linked


def analyze_traces(paths: list[Path], options: Options, *, use_cache: bool, watch: Watch = unwatched) -> list[Report]:
    paths = [files.one_trace(path) for path in paths]
    reports = [TraceSource(path, options, use_cache=use_cache, watch=watch).report() for path in paths]
    return list(map(titled, reports, files.labels(paths)))


def titled(report: Report, title: str) -> Report:
    return replace(report, title=title, summary=report.summary | {"trace": title})
