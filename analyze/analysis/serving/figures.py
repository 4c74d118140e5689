"""What a report of iterations leads with: its summary keys, headline figures, verdict and notes."""

from typing import Any

import polars as pl

from analyze.analysis.common import LEAST_SHARE, ratio, total
from analyze.analysis.metrics.utilization import utilization
from analyze.analysis.scope import Scope
from analyze.analysis.serving.limits import FROM_OTHER_ITERATION
from analyze.analysis.serving.tables import SPECULATES, WAITED_NS, iteration_part_table, iteration_table, summarised
from analyze.model.vocabulary import FROM_ITERATIONS, FROM_OPS_AND_KERNELS
from analyze.model.words import UNKNOWN, bandwidth, counted, duration, gigabytes, number, percent, sentences
from analyze.report.model import Figure, in_us

Row = dict[str, Any]
NOUNS = {
    "prefill": "prefill",
    "mixed": "mixed iteration",
    "decode": "decode",
    "denoise": "denoising iteration",
    None: "iteration",
}
_LABELS = {"prefill": "Prefill", "mixed": "Mixed", "decode": "Decode", "denoise": "Denoising", None: "Iteration"}
_FIRST_ASKED = ("decode", "denoise", "prefill", "mixed", None)


def one_of(kind: str | None) -> str:
    return f"a {NOUNS[kind]}" if kind else "an iteration"


class IterationFigures:
    """For a scope that has iterations."""

    def __init__(self, scope: Scope) -> None:
        self._linked, self._hardware = scope.linked, utilization(scope).hardware
        self._iterations, self._parts = iteration_table(scope), iteration_part_table(scope)
        rows = {row["kind"]: row for row in summarised(self._iterations).rows(named=True)}
        self._kinds = {kind: rows[kind] for kind in _FIRST_ASKED if kind in rows}

    def summary(self) -> Row:
        decode, prefill = self._kinds.get("decode", {}), self._kinds.get("prefill", {})
        iterations = self._iterations
        output, waited_ns = iterations.select(pl.col("decoding").cast(pl.Float64).sum(), waited=WAITED_NS).row(0)
        if iterations.select(SPECULATES).item():
            output = None
        times_ns = {
            "decode_us": decode.get("median_ns"),
            "decode_p99_us": decode.get("p99_ns"),
            "prefill_us": prefill.get("median_ns"),
            "per_token_us": ratio(waited_ns, output) if output else None,
        }
        return {name: in_us(ns) for name, ns in times_ns.items()} | {
            "output_tokens_per_s": ratio(output * 1e9, total(iterations, "wall_ns")) if output else None,
            "decode_limit_share": decode.get("limit_share"),
            "prefill_limit_share": prefill.get("limit_share"),
        }

    def headline(self, summary: Row) -> list[Figure]:
        figures = []
        for kind, row in self._kinds.items():
            figures.append(Figure(_LABELS[kind], _time(row["median_ns"]), self._detail(kind, row)))
            if kind and summary["devices"]:
                figures.append(self._against_limit(kind, row))
        if summary["output_tokens_per_s"]:
            figures += self._output(summary)
        if figures and summary["devices"]:
            gap_ns, wall_ns = self._iterations.select(pl.col("host_gap_ns", "wall_ns").sum()).row(0)
            waits = f"the GPU waits {_time(gap_ns / self._iterations.height)} an iteration for the host, as traced"
            figures.append(Figure("Host gap", percent(ratio(gap_ns, wall_ns)), waits))
        return figures

    def _output(self, summary: Row) -> list[Figure]:
        """The rate is of the chosen iterations, but a request also waits behind prefills that are not chosen."""
        rate, each = number(summary["output_tokens_per_s"]), duration(summary["per_token_us"])
        stall = pl.col("stall_ns")
        chosen_prefills = pl.col("wall_ns").filter(pl.col("kind") == "prefill").sum().over("run")
        if self._iterations.select((stall > chosen_prefills).any()).item():
            return [
                Figure("Output tokens/s", rate, "as traced, in the chosen iterations alone"),
                Figure("Time per token", each, "for a request, with its waits behind prefills that are not chosen"),
            ]
        stalls = ", with its waits behind prefills" if self._iterations["stall_ns"].sum() else ""
        return [Figure("Output tokens/s", rate, f"as traced; a request gets one every {each}{stalls}")]

    def _detail(self, kind: str | None, row: Row) -> str:
        count = counted(row["iterations"], NOUNS[kind])
        spread = f"median of {count}; p99 {_time(row['p99_ns'])}" if row["iterations"] > 1 else count
        sizes = [f"batch {number(row['requests'])}" if row["requests"] else None]
        if kind == "decode":
            sizes.append(row["context_length"] and f"context {number(round(row['context_length']))}")
        elif row["tokens"]:
            sizes += [counted(row["tokens"], "token"), f"{number(row['tokens_per_s'])} tokens/s"]
        return "; ".join(filter(None, [spread, ", ".join(filter(None, sizes))]))

    def _against_limit(self, kind: str, row: Row) -> Figure:
        label = f"{_LABELS[kind]} vs limit"
        if row["limit_share"] is None:
            return Figure(label, UNKNOWN, self._why_no_limit(kind))
        at_best = f"{_time(row['limit_ns'])} at best{self._where_known(kind)}"
        if row["limit"] == "compute":
            return Figure(label, percent(row["limit_share"]), f"compute: {number(row['tflops'])} TFLOP/s; {at_best}")
        own = self._iterations.filter(kind=kind).drop_nulls("limit_ns")
        weights, cache = own.select(pl.col("weight_bytes", "kv_bytes").median()).row(0)
        read = f"{gigabytes(weights)} of weights"
        read += ", KV cache unknown," if cache is None else f" and {gigabytes(cache)} of KV cache"
        sign = "≥ " if own["kv_bytes"].has_nulls() else ""
        detail = f"bandwidth: {read} at {bandwidth(row['gbps'])}; {at_best}"
        return Figure(label, sign + percent(row["limit_share"]), detail)

    def _where_known(self, kind: str | None) -> str:
        """If only some have a limit, it stands against their time and not that of all."""
        own = self._iterations.filter(pl.col("kind").eq_missing(kind))
        known, median_ns = own.drop_nulls("limit_ns").select(pl.len(), pl.col("wall_ns").median()).row(0)
        if known == own.height:
            return ""
        return f" against {_time(median_ns)} in the {counted(known, NOUNS[kind])} whose weights are known"

    def _why_no_limit(self, kind: str) -> str:
        own = self._iterations.filter(kind=kind)
        if own["weight_bytes"].count():
            return "the GPU's peaks are unknown"
        if self._parts.filter(kind=kind, part="experts")["read_bytes"].has_nulls():
            return "the trace does not show which experts' weights were read"
        if own.select((pl.col("graph_share") > 0).any()).item():
            return "a graph hides the weights' shapes: pass --graphs, or record a prefill too"
        return "some GEMMs do not show their weights" if self._linked.has_shapes else "record with shapes"

    def sentence(self) -> str:
        """To follow the verdict, on the kind that takes most time."""
        kind, row = max(self._kinds.items(), key=lambda item: item[1]["total_ns"])
        size = counted(row["tokens"], "token") if row["tokens"] and kind != "denoise" else None
        if kind == "decode" and row["requests"]:
            size = counted(row["requests"], "request")
        takes = sentences(one_of(kind).capitalize(), size and f"of {size}", f"takes {_time(row['median_ns'])}")
        if row["limit_ns"] is None:
            return f"{takes} as traced."
        peak = "the compute peak" if row["limit"] == "compute" else "the memory's bandwidth"
        return f"{takes} as traced, where {peak} allows {_time(row['limit_ns'])}{self._where_known(kind)}."

    def notes(self, summary: Row) -> list[str]:
        iterations, found = self._iterations, []
        if iterations.height > summary["steps"] and self._linked.step_source != FROM_ITERATIONS:
            kind = next(iter(self._kinds)) or "0-"
            each = number(iterations.height / summary["steps"])
            found.append(
                f"The plan, savings and totals are for a step, which holds {each} iterations here. "
                f"With --iterations {kind} they are for one of those."
            )
        if self._linked.iteration_source == FROM_OPS_AND_KERNELS:
            found.append("No engine marks the iterations, so they and their sizes are inferred from ops and kernels.")
        if self._hardware and iterations["limit_ns"].count():
            found.append(
                "An iteration's limit is an estimate: the longer of reading its weights and KV cache once, at "
                f"{bandwidth(self._hardware.gbps)}, and of its matrix FLOPs at the dense peak."
            )
        if FROM_OTHER_ITERATION in iterations["weight_source"]:
            found.append("Where a graph hides the shapes, weights are inferred from an iteration with as many GEMMs.")
        if iterations.select(SPECULATES).item():
            found.append(
                "Decodes check several tokens for each request, and the trace does not say how many were accepted, "
                "so the rate of output tokens is unknown."
            )
        if iterations.height == 1 and (iterations["host_gap_ns"][0] or 0) > LEAST_SHARE * iterations["wall_ns"][0]:
            found.append("One iteration cannot show whether the one before would hide the host's time to prepare it.")
        return found


def _time(ns: float) -> str:
    return duration(ns / 1000)
