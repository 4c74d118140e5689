"""Read, link and report, skipping what the cache already holds.

The stages are imported where they run, so that a cached answer does not pay for loading them.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from analyze.model.errors import AnalyzeError, UnreadableError
from analyze.model.linked import Linked
from analyze.model.options import STANDARD_INPUT, Options
from analyze.model.wishes import Wishes
from analyze.names.rules import ClassRule, load_rules
from analyze.report.model import Report
from analyze.run import cache, files
from analyze.run.heap import trim_heap

if TYPE_CHECKING:
    from analyze.link.graphs.nodes import Lender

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
        if self._fingerprint and (report := self._report_entry.load_report()):
            return _titled(report, self._title)
        with ThreadPoolExecutor(1) as helper:  # unpacking the cache releases the GIL, so it overlaps the import
            loading = helper.submit(self._cached)
            from analyze.analysis.single import trace_report

        cached = loading.result()
        linked = self._linked = cached or self._read()
        with self._naming_the_file():
            report = trace_report(linked, self._options, self._title, self._rules)
        # A report from cached links is quick to make, and storing it would only slow this answer.
        if not cached:
            self._store(linked, report)
        return report

    def whatif(self, wishes: Wishes) -> Report:
        from analyze.analysis.whatif.report import check_wishes, whatif_report

        check_wishes(wishes)
        if (linked := self._linked or self._cached()) is None:
            linked = self._read()
            self._store(linked)
        self._linked = linked
        with self._naming_the_file():
            return whatif_report(linked, self._options, wishes, self._title, self._rules)

    def _fingerprint_now(self) -> str | None:
        return cache.fingerprint(self._path, *self._others)

    def _cached(self) -> Linked | None:
        return self._linked_entry.load_linked() if self._fingerprint else None

    def _read(self) -> Linked:
        return _link(self._path, self._others, self._rules, self._options, self._watch, self._jobs)

    def _store(self, linked: Linked, report: Report | None = None) -> None:
        if not self._fingerprint or self._fingerprint != self._fingerprint_now():  # the files may have changed since
            return
        trim_heap()
        with ThreadPoolExecutor(1 if linked.is_huge else 2) as pool:
            stores = [pool.submit(self._linked_entry.store_linked, linked)]
            if report:
                stores.append(pool.submit(self._report_entry.store_report, report))
        for store in stores:
            store.result()

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except UnreadableError as error:
            raise AnalyzeError(f"{self._path}: {error}") from None


def analyze_trace(
    path: Path, options: Options, *, use_cache: bool = True, watch: Watch = unwatched, jobs: int | None = None
) -> Report:
    return TraceSource(path, options, use_cache=use_cache, watch=watch, jobs=jobs).report()


def _link(
    path: Path, others: list[Path], rules: list[ClassRule], options: Options, watch: Watch, jobs: int | None
) -> Linked:
    from analyze.link.linker import link
    from analyze.names.interpret import interpret
    from analyze.read.reader import read_trace

    with watch(path) as progress:
        # In a list, so that linking holds the only reference and can let go of the largest table.
        traces = [interpret(read_trace(path, progress=progress, jobs=jobs))]
        lenders: list[Lender] = []
        if (traces[0].calls["kind"] == "graph_launch").any():
            from analyze.run.lenders import find_lenders

            lenders, notices = find_lenders(traces[0], others, options, rules, jobs)
            traces[0] = replace(traces[0], notices=[*traces[0].notices, *notices])
        linked = link(traces.pop(), rules, options.layer_pattern, options.step_pattern, lenders)
    trim_heap()
    return linked


def analyze_traces(paths: list[Path], options: Options, *, use_cache: bool, watch: Watch = unwatched) -> list[Report]:
    paths = [files.one_trace(path) for path in paths]
    reports = [analyze_trace(path, options, use_cache=use_cache, watch=watch) for path in paths]
    return list(map(_titled, reports, files.labels(paths)))


def _titled(report: Report, title: str) -> Report:
    return replace(report, title=title, summary=report.summary | {"trace": title})
