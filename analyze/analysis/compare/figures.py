"""The figures that a diff compares and that its gate can judge. Needs no polars, so that --help is quick."""

OF_THE_GPU = (
    "gpu_time_us",
    "kernel_time_us",
    "gpu_busy_us",
    "gpu_idle_us",
    "exposed_comm_us",
    "host_blocked_us",
    "gpu_events",
    "kernels",
)
SUMMED = (*OF_THE_GPU, "model_flops")  # totals over the trace, which are compared per step
OF_A_STEP = ("step_us", "step_median_us", "unprofiled_step_us", *SUMMED)
PER_UNIT = {"token": "step_per_token_us", "sample": "step_per_sample_us"}  # the first that both traces know counts
_RATES = ("mfu", "hfu", "mfu_unprofiled", "kernel_efficiency", "tokens_per_s", "output_tokens_per_s")
HIGHER_IS_BETTER = (*_RATES, "samples_per_s")
OF_MEMORY = ("peak_allocated_bytes", "peak_reserved_bytes")
FIGURES = (
    *OF_A_STEP,
    *_RATES,
    *OF_MEMORY,
    "decode_us",
    "decode_p99_us",
    "prefill_us",
    "per_token_us",
    "samples_per_s",
    *PER_UNIT.values(),
    "padding_share",
)
LIKE_ITERATION = "like_iteration_us"
# What the verdict judges, and the gate without --fail-on, by the diff's basis; but see `PER_UNIT`.
JUDGED = {"traced": "step_us", "unprofiled": "unprofiled_step_us", "iterations": LIKE_ITERATION}
