"""The commands on one trace: each parses its arguments, calls the library and hands the report on."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from analyze.cli import flags as shared
from analyze.cli.comparisons import diff, history, ranks, scaling
from analyze.cli.delivery import Delivery, sources, warn
from analyze.cli.merge import merge
from analyze.cli.streams import complain, emit, watch_reading
from analyze.model.errors import AnalyzeError
from analyze.model.wishes import ACTIONS, Applied, Rescaling, Wishes
from analyze.run.destination import destination

if TYPE_CHECKING:
    from analyze.report.model import Report

_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


command_line = click.Group(commands=[diff, history, scaling, ranks, merge], context_settings=_SETTINGS)


def _reports(paths: list[Path], flags: dict[str, Any]) -> Iterator["Report"]:
    options = shared.options_of(flags)
    from analyze.run.trace_report import trace_reports

    return trace_reports(paths, options, not flags["no_cache"], watch_reading)


@click.command(context_settings=_SETTINGS, no_args_is_help=True)
@click.argument("traces", metavar="TRACE...", nargs=-1, required=True, type=shared.PATH)
@shared.table
@shared.totals
@shared.output
@shared.analysis
@click.version_option(package_name="kinetoscope", prog_name="analyze")
def report(traces: tuple[Path, ...], **flags: Any) -> int:
    """Say where a PyTorch step went, and what to fix first.

    TRACE is a profiler trace (plain, gzip, xz or zstd), a folder that holds one, or - for standard input.

    \b
      analyze trace.json                           the report
      analyze trace.json -o report.html            or .xlsx, .md, .json, FOLDER/
      analyze trace.json --table op_shapes --sort tflops
      analyze a.json b.json --table summary --format csv

    \b
    Other commands, each with its own --help:
      analyze whatif TRACE         the step after a fix or a change
      analyze diff BASE NEW        what changed, per step
      analyze history TRACE...     runs over time, and where they shift
      analyze scaling TRACE...     how cost grows with size
      analyze ranks FOLDER         the ranks of a job, and the straggler
      analyze merge FOLDER         one trace of chosen ranks and steps, for Perfetto
      analyze flame TRACE          folded stacks or a flame graph
      analyze sql TRACE QUERY      SQL over the tables
      analyze tables [NAME]        the tables and their columns

    Exit status: 0 done, 1 a gate or --strict failed, 2 bad input or usage.
    """
    delivery = Delivery("trace", list(traces), flags)
    reports = _reports(list(traces), flags)
    from analyze.report.per_step import in_totals

    reports = map(in_totals, reports) if flags["totals"] else reports
    if len(traces) == 1:
        return delivery.deliver(next(reports))
    from analyze.report.query import main_figures, stacked

    several, table = stacked(reports, delivery.table_name or "summary")
    if delivery.table_name or not delivery.is_text:
        return delivery.deliver(several, table)
    status = delivery.deliver(several, main_figures(table))
    complain("more", "--table summary has every figure. For runs over time, use `analyze history`.")
    return status


@command_line.command(no_args_is_help=True)
@click.argument("trace", type=shared.PATH)
@click.option("--fix", metavar="CODE", multiple=True, help="Apply a finding's fix.")
@click.option("--apply", metavar="ACTION", multiple=True, help=f"Change the job: {', '.join(ACTIONS.values())}.")
@click.option(
    "--gpu", metavar="WHAT=FACTOR", multiple=True, help="Multiply the time of the GPU work that WHAT launches."
)
@click.option("--host", metavar="WHAT=FACTOR", multiple=True, help="Multiply WHAT's own host time.")
@click.option("--device", metavar="NAME", help="Another GPU from the hardware table. Rough.")
@shared.table
@shared.output
@shared.analysis
def whatif(trace: Path, **flags: Any) -> int:
    """Predict the step and its peak of memory after changes, by replaying the trace.

    WHAT is all, or class:, part:, module:, range:, op: or kernel: and a glob. Changes can be repeated and combined.

    \b
      analyze whatif trace.json --fix dataloader --fix misaligned_gemm
      analyze whatif trace.json --gpu class:attention=0.5 --host 'range:log*=0'
      analyze whatif trace.json --apply checkpointing --apply batch_factor=4
      analyze whatif trace.json --device B200
    """
    on_gpu = (Rescaling.parse("gpu", text) for text in flags["gpu"])
    on_host = (Rescaling.parse("host", text) for text in flags["host"])
    wishes = Wishes(flags["fix"], (*on_gpu, *on_host), flags["device"], tuple(map(Applied.parse, flags["apply"])))
    delivery, options = Delivery("whatif", [trace], flags), shared.options_of(flags)
    from analyze.run.pipeline import TraceSource

    source = TraceSource(trace, options, use_cache=not flags["no_cache"], watch=watch_reading)
    return delivery.deliver(source.whatif(wishes))


@command_line.command(no_args_is_help=True)
@click.argument("trace", type=shared.PATH)
@click.option("--by", type=click.Choice(["gpu", "cpu"]), help="The time to show. Default: GPU, if there is any.")
@click.option("-o", "--output", metavar="PATH", help="A .svg picture, or .folded stacks.")
@click.option("--format", "form", type=click.Choice(["folded", "svg"]), help="Default: folded.")
@shared.analysis
def flame(trace: Path, by: str | None, output: str | None, form: str | None, **flags: Any) -> int:
    """Write folded stacks for flamegraph.pl and speedscope, in nanoseconds, or draw them.

    \b
      analyze flame trace.json > stacks.folded
      analyze flame trace.json --by cpu -o flame.svg
    """
    form = form or ("folded" if output and output.endswith(".txt") else None)
    to = destination(output, form, sources([trace], flags), ("", "folded", "svg")) if output else None
    result = next(_reports([trace], flags))
    from analyze.render.flame.picture import svg
    from analyze.render.flame.stacks import folded

    measure = by or ("gpu" if result.frame("flame")["gpu_us"].sum() else "cpu")
    if not result.frame("flame")[f"{measure}_us"].sum():
        raise AnalyzeError(f"{trace}: it has no {measure.upper()} time to draw. Change --by.")
    status = warn(result.warnings, flags["strict"])
    content = (svg if (to.form if to else form) == "svg" else folded)(result, measure)
    if to:
        to.write([(to.path, content)])
    else:
        emit(content)
    return status


@command_line.command(no_args_is_help=True)
@click.argument("trace", type=shared.PATH)
@click.argument("query")
@shared.output
@shared.analysis
def sql(trace: Path, query: str, **flags: Any) -> int:
    """Run polars SQL over a trace's tables.

    \b
      analyze sql trace.json "SELECT op, SUM(dur_us) AS gpu_us FROM launches WHERE layer = 3 GROUP BY op"
    """
    delivery = Delivery("trace", [trace], flags)
    result = next(_reports([trace], flags))
    from analyze.report.sql import sql as answer

    return delivery.deliver(result, answer(result, query))


@command_line.command()
@click.argument("name", required=False)
def tables(name: str | None) -> int:
    """List the tables of every command, or explain the columns of those called NAME.

    \b
      analyze tables
      analyze tables modules
    """
    from analyze.render.listing import listing

    emit(listing(name).encode())
    return 0
