"""What capture recorded of the job."""

import polars as pl

from analyze.analysis.scope import Scope


def facts_table(scope: Scope) -> pl.DataFrame:
    header = scope.linked.header
    facts = {
        "torch_version": header.torch_version,
        "label": header.label,
        "trainable_parameters": header.trainable_parameters,
        "samples_per_step": header.samples_per_step,
        "unprofiled_steps_us": " ".join(f"{sample:.1f}" for sample in header.unprofiled_steps_us) or None,
        "unprofiled_after_profiler": "true" if header.unprofiled_after_profiler else None,
        "is_dirty": "true" if header.is_dirty else None,
        **header.notes,
    }
    rows = [(name, str(value)) for name, value in facts.items() if value is not None]
    return pl.DataFrame(rows, schema={"fact": pl.String, "text": pl.String}, orient="row")
