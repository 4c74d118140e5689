"""The commands that compare several traces, and their gate."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from analyze.analysis.compare.figures import FIGURES, LIKE_ITERATION
from analyze.cli import flags as shared
from analyze.cli.delivery import Delivery
from analyze.cli.streams import complain, watch_reading
from analyze.model.errors import AnalyzeError
from analyze.model.typed import typed_list

if TYPE_CHECKING:
    from analyze.analysis.compare.gate import Gate
    from analyze.report.model import Report

_GATED = (*FIGURES, LIKE_ITERATION)


def _percentage(_: click.Context, __: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        limit = float(text.strip().removesuffix("%")) / 100
    except ValueError:
        limit = None
    if limit is None or not text.strip().endswith("%") or not 0 <= limit < float("inf"):  # 0.03 could mean 3% or 0.03%
        raise click.BadParameter(f"{text!r} is not a percentage. Write it as 3%.")
    return limit


_gate = shared.together(
    click.option(
        "--fail-above", metavar="N%", callback=_percentage, help="Exit 1 if it got more than this much worse."
    ),
    click.option("--fail-on", metavar="FIGURE", type=click.Choice(_GATED), help=f"Gate on one of {', '.join(_GATED)}."),
)


def _check_gate(limit: float | None, figure: str | None) -> None:
    if figure and limit is None:
        raise AnalyzeError("--fail-on needs a limit. Add one, as in --fail-above 3%.")


def _deliver_gated(delivery: Delivery, report: "Report", gate: "Gate | None") -> int:
    """The report is written whatever the gate says."""
    from analyze.analysis.compare.gate import FAILED, REFUSED, with_gate

    status = delivery.deliver(with_gate(report, gate) if gate else report)
    if gate and gate.status == REFUSED:
        raise AnalyzeError(f"The gate cannot judge. {gate.message}")
    if gate and gate.status == FAILED:
        complain("gate failed", gate.message)
        return 1
    return status


@click.command(no_args_is_help=True)
@click.argument("base", type=shared.PATH)
@click.argument("new", type=shared.PATH)
@_gate
@shared.table
@shared.output
@shared.analysis
def diff(base: Path, new: Path, fail_above: float | None, fail_on: str | None, **flags: Any) -> int:
    """Explain the change in step time from BASE to NEW. Each is a trace or its JSON report.

    The verdict and the gate judge the mean, per token where both traces were told their tokens. With --fail-above,
    traces that cannot be judged exit 2. For the actions that were taken, it shows what whatif predicts.

    \b
      analyze diff before.json after.json
      analyze diff main.json pr.json --fail-above 3% -o comment.md
      analyze diff main.json pr.json --fail-above 5% --fail-on peak_allocated_bytes
    """
    _check_gate(fail_above, fail_on)
    delivery, options = Delivery("diff", [base, new], flags), shared.options_of(flags)
    from analyze.analysis.compare.comparison import TracePair
    from analyze.analysis.compare.diff import diff_report
    from analyze.analysis.compare.gate import diff_gate
    from analyze.run.stored import open_reports

    comparison = TracePair(*open_reports([base, new], options, not flags["no_cache"], watch_reading))
    gate = None if fail_above is None else diff_gate(comparison, fail_above, fail_on)
    return _deliver_gated(delivery, diff_report(comparison), gate)


@click.command(no_args_is_help=True)
@click.argument("runs", metavar="TRACE...", nargs=-1, required=True, type=shared.PATH)
@click.option(
    "--by",
    type=click.Choice(["date", "label"]),
    default="date",
    help="Order and plot runs by capture's dates, where they have them (the default), or as given and by name.",
)
@_gate
@shared.table
@shared.output
@shared.analysis
def history(runs: tuple[Path, ...], by: str, fail_above: float | None, fail_on: str | None, **flags: Any) -> int:
    """Show runs over time, and explain where their level shifts.

    Each TRACE is a trace, its JSON report, or a folder of those. Runs without dates are taken as oldest first. The gate
    fails if the last run is worse than the level before it, by more than the limit and than the noise between runs.

    \b
      analyze history nightly/*/ -o history.html
      analyze history reports/ --fail-above 3% -o comment.md
    """
    _check_gate(fail_above, fail_on)
    from analyze.analysis.compare.history.gate import history_gate
    from analyze.analysis.compare.history.report import history_report
    from analyze.run.history import read_history, run_files

    found = run_files(list(runs))
    delivery = Delivery("history", [file.path for file in found if file.path.is_file()], flags)
    series = read_history(found, by, shared.options_of(flags), not flags["no_cache"], watch_reading)
    gate = None if fail_above is None else history_gate(series, fail_above, fail_on)
    return _deliver_gated(delivery, history_report(series), gate)


def _sizes(_: click.Context, __: click.Parameter, text: str | None) -> list[float] | None:
    return None if text is None else typed_list("--sizes", text)


@click.command(no_args_is_help=True)
@click.argument("traces", metavar="TRACE...", nargs=-1, required=True, type=shared.PATH)
@click.option("--sizes", metavar="LIST", callback=_sizes, help="One per trace, in order. Default: capture's metadata.")
@shared.table
@shared.output
@shared.analysis
def scaling(traces: tuple[Path, ...], sizes: list[float] | None, **flags: Any) -> int:
    """Show how cost grows with size.

    \b
      analyze scaling sweep/
      analyze scaling s.json m.json l.json --sizes 128,512,1024
    """
    delivery, options = Delivery("scaling", list(traces), flags), shared.options_of(flags)
    from analyze.run.several import run_scaling

    return delivery.deliver(run_scaling(list(traces), sizes, options, not flags["no_cache"], watch_reading))


@click.command(no_args_is_help=True)
@click.argument("folder", type=shared.PATH)
@shared.jobs
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, whose workers see the same paths.")
@shared.table
@shared.output
@shared.analysis
def ranks(folder: Path, jobs: int | None, scheduler: str | None, **flags: Any) -> int:
    """Compare the ranks of a job, one trace each, and find the straggler.

    \b
      analyze ranks traces/
      analyze ranks /shared/job/ --scheduler tcp://head:8786 -o ranks.html
    """
    delivery, options = Delivery("ranks", [folder], flags), shared.options_of(flags)
    from analyze.run.several import run_ranks

    return delivery.deliver(run_ranks(folder, options, shared.workers(jobs, scheduler)))
