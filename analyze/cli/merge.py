"""The `merge` command, which writes a trace and not a report."""

import os
from pathlib import Path
from typing import Any

import click

from analyze.cli import flags as shared
from analyze.cli.delivery import sources, warn
from analyze.cli.streams import complain, watch_reading
from analyze.model.errors import AnalyzeError
from analyze.model.options import STANDARD_INPUT
from analyze.model.words import counted, size
from analyze.run import files
from analyze.run.destination import destination


@click.command(no_args_is_help=True)
@click.argument("source", metavar="FOLDER", type=shared.PATH)
@click.option("-o", "--output", metavar="PATH", required=True, help="A .json.gz or .json file.")
@click.option("--ranks", metavar="LIST", help="Only these ranks: 0, 0-7 or 0,8-11.")
@shared.jobs
@shared.reading
def merge(source: Path, output: str, ranks: str | None, jobs: int | None, **flags: Any) -> int:
    """Write one trace for Perfetto: the ranks on one clock, with module, phase and layer on each kernel.

    Given one trace in place of FOLDER, it cuts that down to the steps asked for.

    \b
      analyze merge traces/ -o job.json.gz --ranks 0,5 --steps 3
      analyze merge huge.json -o step.json.gz --steps 12
    """
    is_folder = os.path.isdir(source)  # noqa: PTH112 (never raises)
    if not output.lower().endswith((".json", ".json.gz")):
        raise AnalyzeError(f"{output}: merge writes a trace. End -o in .json.gz or .json.")
    if source == STANDARD_INPUT or (os.path.exists(source) and not (is_folder or source.is_file())):  # noqa: PTH110
        raise AnalyzeError(f"{source}: merge reads a trace twice, which a pipe does not allow. Save it to a file.")
    if ranks is not None and not is_folder:
        raise AnalyzeError(f"{source}: --ranks chooses among a folder's traces. Pass the folder, or drop --ranks.")
    options = shared.options_of(flags)
    to = destination(output, None, sources([source], flags), ("", "json", "gz"))
    from analyze.run.merging import Input, MergedTrace, inputs_of_folder

    if is_folder:
        inputs, warnings = inputs_of_folder(source, ranks, options, shared.workers(jobs))
    else:
        inputs, warnings = [Input(source, files.label(source), options)], []
    merged = MergedTrace(inputs, not flags["no_cache"], watch_reading)
    to.write([(to.path, merged.content(is_gzipped=to.form == "gz"))])
    status = warn(warnings if is_folder else merged.notices, flags["strict"])
    events = counted(merged.copier.count, "event")
    amounts = f"{events} from {counted(len(inputs), 'trace')}, {size(merged.bytes)} of JSON"
    complain("wrote", f"{to.path}: {amounts}")
    return status
