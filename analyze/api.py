"""The Python interface, for notebooks and scripts."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from analyze.model.errors import AnalyzeError
from analyze.model.options import Options
from analyze.model.typed import typed_list, typed_number
from analyze.model.wishes import Applied, Rescaling, Side, Wishes
from analyze.model.words import shortened
from analyze.render.formats import Style, render
from analyze.report.model import Report, Table
from analyze.report.query import SeveralTraces, main_figures
from analyze.report.sql import sql
from analyze.run import files
from analyze.run.destination import destination
from analyze.run.pipeline import TraceSource
from analyze.run.save import save
from analyze.run.trace_report import trace_report, trace_reports

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PathLike = str | os.PathLike[str]


class Result:
    """What `load`, `whatif` and the comparisons return. Times are microseconds, and unknown is None."""

    def __init__(self, report: Report, inputs: Iterable[Path]) -> None:
        self._report = report
        self._inputs = [found.absolute() for path in inputs for found in files.inputs_at(path)]
        self._source: TraceSource | None = None

    @property
    def summary(self) -> dict[str, Any]:
        return dict(self._report.summary)

    @property
    def warnings(self) -> list[dict[str, str]]:
        """Each has a `code` and a `message`."""
        return [asdict(warning) for warning in self._report.warnings]

    @property
    def tables(self) -> list[str]:
        """The names that `table` takes."""
        return list(dict.fromkeys(("summary", *self._report.tables)))

    @property
    def plots(self) -> list[str]:
        """The names that `plot` takes."""
        from analyze.render import plots

        return plots.names(self._report)

    def table(self, name: str) -> pl.DataFrame:
        return self._report.frame(name).clone()

    def plot(self, name: str) -> "Figure":
        from analyze.render import plots

        return plots.figure(self._report, name)

    def sql(self, text: str) -> pl.DataFrame:
        """Run polars SQL over the tables."""
        return sql(self._report, text).frame

    def whatif(
        self,
        *,
        fix: str | Iterable[str] | None = None,
        gpu: Mapping[str, float] | None = None,
        host: Mapping[str, float] | None = None,
        device: str | None = None,
        apply: str | Iterable[str] | None = None,
    ) -> "Result":
        """The step and its peak after these changes, as in `whatif(fix="sync", gpu={"class:gemm": 0.5})`."""
        if self._source is None:
            raise AnalyzeError(f"{self._report.title}: it is not the result for one trace. Use a result of load().")
        rescalings = (*_rescalings("gpu", gpu), *_rescalings("host", host))
        actions = tuple(map(Applied.parse, _texts(apply)))
        wishes = Wishes(_texts(fix), rescalings, None if device is None else str(device), actions)
        return Result(self._source.whatif(wishes), self._inputs)

    def save(self, path: PathLike) -> None:
        """As `-o` does: by suffix, or a folder of tables and plots."""
        to = destination(path, None, self._inputs)
        save(self._report, None if to.is_folder else self._only_table(), to, Style(bom=True))

    def _only_table(self) -> Table | None:
        """Several traces have no report of their own, so their summaries stand for one."""
        return None if self._report.is_whole else self._report.table("summary")

    def __repr__(self) -> str:
        return f"<analyze.Result {self._report.title!r}: {self._report.verdict!r}>"

    def _repr_markdown_(self) -> str:
        table = self._only_table()
        return render(self._report, table and main_figures(table), "md", Style()).decode()


def load(
    trace: PathLike | Iterable[PathLike],
    *,
    steps: str | int | None = None,
    rules: PathLike | None = None,
    layer_pattern: str | None = None,
    peak_tflops: float | str | None = None,
    flops_per_step: float | str | None = None,
    params: float | str | None = None,
    tokens_per_step: float | str | None = None,
    cache: bool = True,
    step_pattern: str | None = None,
    graphs: PathLike | None = None,
    iterations: str | int | None = None,
) -> Result:
    """Analyze a trace, or a folder that holds one. The arguments are the command's options of the same names.

    With a list of traces, each table has the rows of all, with `trace` first.
    """
    paths = _paths(trace)
    rules_path, graphs_path = (None if given is None else Path(given).expanduser() for given in (rules, graphs))
    chosen = None if steps is None else str(steps)
    options = Options(
        chosen,
        rules_path,
        layer_pattern,
        _number("peak_tflops", peak_tflops),
        _number("flops_per_step", flops_per_step),
        _number("params", params),
        _number("tokens_per_step", tokens_per_step),
        step_pattern,
        graphs_path,
        None if iterations is None else str(iterations),
    )
    inputs = filter(None, [*paths, graphs_path, rules_path])
    if not isinstance(trace, str | os.PathLike):
        absolute = [path.absolute() for path in paths]  # a table may be asked for from another folder
        return Result(SeveralTraces(lambda: trace_reports(absolute, options, cache)), inputs)
    source = TraceSource(paths[0], options, use_cache=cache)
    result = Result(trace_report(source), inputs)
    result._source = source
    return result


def diff(base: Result | PathLike, new: Result | PathLike) -> Result:
    """What changed per step. Pass traces, their JSON reports, or results of `load` to set options."""
    from analyze.analysis.compare.comparison import TracePair
    from analyze.analysis.compare.diff import diff_report

    before, after = map(_loaded, (base, new))
    names = files.labels([before._inputs[0], after._inputs[0]])
    reports = (side._report.changed(title=name) for side, name in zip((before, after), names, strict=True))
    return Result(diff_report(TracePair(*reports)), [*before._inputs, *after._inputs])


def history(runs: Iterable[PathLike] | PathLike, *, by: str = "date") -> Result:
    """Runs over time, and where their level shifts: traces, their JSON reports, or folders of those."""
    from analyze.analysis.compare.history.report import history_report
    from analyze.run.history import read_history, run_files

    if by not in ("date", "label"):
        raise AnalyzeError(f"by is {by!r}. Pass 'date' or 'label'.")
    found = run_files(_paths(runs))
    series = read_history(found, by, Options(), use_cache=True)
    return Result(history_report(series), [file.path for file in found if file.path.is_file()])


def scaling(traces: Iterable[PathLike] | PathLike, *, sizes: Iterable[float | str] | str | None = None) -> Result:
    """How cost grows with size. Without `sizes`, they come from capture's metadata."""
    from analyze.run.several import run_scaling

    paths = _paths(traces)
    if isinstance(sizes, str):
        sizes = typed_list("sizes", sizes)
    numbers = None if sizes is None else [typed_number("A size", size) for size in sizes]
    return Result(run_scaling(paths, numbers, Options(), use_cache=True), paths)


def ranks(folder: PathLike, *, jobs: int = 1, scheduler: str | None = None) -> Result:
    """One trace per rank, side by side. They are read in `jobs` processes, or on a Dask cluster."""
    from analyze.run.several import Workers, run_ranks

    path = Path(folder).expanduser()
    return Result(run_ranks(path, Options(), Workers(jobs, scheduler)), [path])


def _paths(given: Iterable[PathLike] | PathLike) -> list[Path]:
    """One or several."""
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not listed or not all(isinstance(path, str | os.PathLike) for path in listed):
        raise AnalyzeError(f"{shortened(repr(listed), 80)} is no list of paths. Pass a path, or a list of one or more.")
    return [Path(path).expanduser() for path in listed]


def _number(name: str, typed: float | str | None) -> float | None:
    return None if typed is None else typed_number(name, typed)


def _texts(given: object) -> tuple[str, ...]:
    """One, several or none."""
    several = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return () if given is None else tuple(map(str, several))


def _rescalings(side: Side, factors: Mapping[str, float] | None) -> list[Rescaling]:
    if not isinstance(factors, Mapping | None):
        raise AnalyzeError(f"{side} is {factors!r}. Pass a dict of factors, as in {{'class:gemm': 0.5}}.")
    return [Rescaling.of(side, what, factor) for what, factor in (factors or {}).items()]


def _loaded(trace: Result | PathLike) -> Result:
    from analyze.run.stored import is_stored, open_report

    if isinstance(trace, str | os.PathLike) and is_stored(path := Path(trace).expanduser()):
        return Result(open_report(path, files.label(path), Options(), use_cache=False), [path])
    result = trace if isinstance(trace, Result) else load(trace)
    if result._report.kind != "trace" or not result._report.is_whole:
        raise AnalyzeError(f"{result._report.title}: it is not the result for one trace. Pass a result of load().")
    return result
