"""The figures that a diff compares and that its gate can judge. Needs no polars, so that --help is quick."""

# Totals over the trace, which are compared per step.
SUMMED = (
    "gpu_time_us",
    "kernel_time_us",
    "gpu_busy_us",
    "gpu_idle_us",
    "exposed_comm_us",
    "host_blocked_us",
    "gpu_events",
    "kernels",
    "model_flops",
)
HIGHER_IS_BETTER = ("mfu", "hfu", "mfu_unprofiled", "kernel_efficiency", "tokens_per_s", "output_tokens_per_s")
FIGURES = (
    "step_us",
    "step_median_us",
    "unprofiled_step_us",
    *SUMMED,
    *HIGHER_IS_BETTER,
    "peak_allocated_bytes",
    "peak_reserved_bytes",
    "decode_us",
    "decode_p99_us",
    "prefill_us",
    "per_token_us",
)
LIKE_ITERATION = "like_iteration_us"
# What the gate judges unless it is told, by the diff's basis.
JUDGED = {"traced": "step_us", "unprofiled": "unprofiled_step_us", "iterations": LIKE_ITERATION}
