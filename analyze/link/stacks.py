"""Call stacks for the flame graph: Python frames if the trace has them, else modules and ranges; then ops."""

import numpy as np
import polars as pl

from analyze.link.context import BACKWARD, PHASES, RECOMPUTE, Host, Moments
from analyze.link.forest import Forest, Index, as_index, take
from analyze.link.steps import STEP_RANGE

_PLUMBING = r"^torch/nn/modules/module\.py\(\d+\): (_(wrapped_)?call_impl|inner)$|^<built-in "


def find_stacks(host: Host, launches: pl.DataFrame, launched: Moments) -> pl.DataFrame:
    """`call_stack` (frames joined by semicolons), `step`, `gpu_ns` and `cpu_ns`. Backward sits under its forward."""
    trace, ops = host.trace, host.ops
    frames = trace.frames.filter(~trace.named(_PLUMBING))
    outer = Forest(frames if frames.height else trace.ranges.filter(~trace.named(STEP_RANGE)))
    names = [*trace.names.str.replace(r"^module/[^/]+/", "").str.replace_all(r"[;\r\n]", " ").to_list(), ""]
    paths, texts = _paths(outer, names)
    top = ops.outermost(ops.mask(trace.named("^aten::")))
    name_id = ops.spans["name_id"].to_numpy()

    def places(moments: Moments) -> pl.DataFrame:
        op = take(top, moments.op)
        return pl.DataFrame(
            {
                "path": take(paths, host.owner(outer, moments)),
                "phase": np.where((moments.phase == BACKWARD) | (moments.phase == RECOMPUTE), moments.phase, -1),
                "op": take(name_id, np.where(op >= 0, op, moments.op)),
                "step": host.step(moments.time),
            }
        )

    keys = ["path", "phase", "op", "step"]
    gpu = places(launched).with_columns(launches["kernel"], gpu_ns=launches["dur"]).group_by(*keys, "kernel").sum()
    tops = np.flatnonzero((top < 0) | (top == np.arange(len(ops))))
    cpu_ns = np.where(top[tops] >= 0, (ops.end - ops.start)[tops], ops.self_time()[tops])
    cpu = places(host.at(ops.thread[tops], ops.start[tops], tops)).with_columns(cpu_ns=cpu_ns).group_by(keys).sum()
    # Time in Python between ops.
    roots = np.flatnonzero(ops.parent < 0)
    between = outer.self_time()
    holder = outer.innermost(ops.thread[roots], ops.start[roots])
    np.subtract.at(between, holder[holder >= 0], (ops.end - ops.start)[roots][holder >= 0])
    between[ops.innermost(outer.thread, outer.start) >= 0] = 0
    python = pl.DataFrame({"path": paths, "step": host.step(outer.start), "cpu_ns": np.maximum(between, 0)})
    python = python.group_by("path", "step").sum().with_columns(phase=pl.lit(-1, pl.Int64), op=pl.lit(-1, pl.Int64))

    stacks = pl.concat([gpu, cpu, python], how="diagonal").with_columns(pl.col("gpu_ns", "cpu_ns").fill_null(0))
    parts = ["path", "phase", "op", "kernel"]
    distinct = stacks.select(parts).unique()
    phases = [*(f"[{phase}]" for phase in PHASES), ""]
    joined = [
        ";".join(filter(None, (texts[path], phases[phase], names[op], (kernel or "").replace(";", " "))))
        for path, phase, op, kernel in distinct.rows()
    ]
    distinct = distinct.with_columns(call_stack=pl.Series(joined, dtype=pl.String))
    return stacks.join(distinct, on=parts, nulls_equal=True).drop(parts)


def _paths(spans: Forest, names: list[str]) -> tuple[Index, list[str]]:
    """An id per span for its chain of names, and each chain's text. The last text, for id -1, is empty."""
    name_id, paths = as_index(spans.spans["name_id"]), np.full(len(spans), -1)
    texts: list[str] = []
    for level in spans.levels:
        distinct, ids = np.unique(
            (take(paths, spans.parent[level]) + 1) * len(names) + name_id[level], return_inverse=True
        )
        paths[level] = len(texts) + ids
        for key in distinct.tolist():
            above, name = divmod(key, len(names))
            texts.append(f"{texts[above - 1]};{names[name]}" if above else names[name])
    return paths, [*texts, ""]
