"""Take out of a report the figures that rest on what its trace lacks."""

from typing import Any

import polars as pl

from analyze.analysis.lacks import Lacks

# By name, in the summary and in every table. Counts and sums of the events that are there stay.
_OF_WHOLE_STEPS = {"step_us", "step_median_us", "step_spread_us"}
OF_THE_REPLAY = (
    *("estimated_step_low_us", "estimated_step_high_us", "estimated_mfu", "estimated_idle_share"),
    *("usual_step_us", "limit_step_us"),
)
_OF_STEPS_ON_GPU = {
    *OF_THE_REPLAY,
    *("bound", "mfu", "hfu", "mfu_unprofiled", "profiler_overhead", "gpu_idle_us", "gpu_idle_share"),
    *("step_idle_share", "gpu_step_share", "cpu_step_share"),
}
OF_ITERATIONS = (
    *("decode_us", "decode_p99_us", "prefill_us", "per_token_us", "output_tokens_per_s"),
    *("decode_limit_share", "prefill_limit_share"),
)
_OF_GPU_WORK = {
    *("gemm_share", "exposed_comm_us", "exposed_us", "unknown_flops_share", "graph_matched_share", "tflops", "gbps"),
    *("gemm_flops", "conv_flops", "attention_flops", "recompute_flops"),
    *("model_flops", "model_flops_low", "model_flops_high", "kernel_efficiency", "fused_across_modules_share"),
    *(*OF_ITERATIONS, "host_gap_us"),
}
REPLAY_TABLES = ("plan", "findings", "critical_path", "path_timeline")  # without a verdict they are not computed
_VERDICT_TABLES = ("occasions", "budget", "idle", "idle_sources", "longest_gaps", "gaps")
_ITERATION_TABLES = ("iterations", "iteration_batches", "iteration_parts")


def unknown_figures(lacks: Lacks) -> set[str]:
    return {
        *(_OF_STEPS_ON_GPU if lacks.missing else ()),
        *(_OF_WHOLE_STEPS if lacks.whole_step else ()),
        *(_OF_GPU_WORK if lacks.gpu_work else ()),
    }


def known_values(values: dict[str, Any], lacks: Lacks) -> dict[str, Any]:
    return values | dict.fromkeys(unknown_figures(lacks) & values.keys())


def known_table(name: str, frame: pl.DataFrame, lacks: Lacks) -> pl.DataFrame:
    if not lacks.missing:
        return frame
    is_of_lost_work = (lacks.gpu_work and name in _ITERATION_TABLES) or (lacks.whole_step and name == "steps")
    frame = frame.clear() if is_of_lost_work or name in _VERDICT_TABLES else frame
    return frame.with_columns(frame[column].clear(frame.height) for column in unknown_figures(lacks) & {*frame.columns})
