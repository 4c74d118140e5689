"""Every warning, with the figures it affects."""

from dataclasses import dataclass

CONSEQUENCES = {
    "invalid_json": "Repaired names may differ from the originals, and unreadable values count as unknown.",
    "truncated": "What came after the cut is MISSING, and the profiler writes GPU work after the host's. "
    "Copy or record the trace again.",
    "bad_time": "The window, busy and idle time, time by op and MFU may be off.",
    "bad_shapes": "They count as recorded without shapes, so their FLOPs and bytes are unknown. "
    "Use the file as the profiler wrote it.",
    "mixed_up_times": "They are paired again by their order, which is an inference: it gives each kernel the same time "
    "in every layer. Their sum is unaffected, but a timeline viewer shows other times for them.",
    "kernel_before_launch": "The host and GPU clocks disagree, so launch latency and idle causes are less exact.",
    "duplicate_correlation": "Their op, module, layer, phase and step may be wrong or unknown; totals are unaffected.",
    "missing_launch": "They count in the totals but have no op, module or FLOPs. Those queued before the first step "
    "are in no figure per step; the rest go to the step in which they ran.",
    "missing_kernel": "GPU time and MFU are too low and idle time too high. Synchronize before recording stops.",
    "graph_replay": "They are classed by name and have no op, shape or module of their own, so their FLOPs are "
    "unknown. Pass --graphs with a trace of their capture or of the same step without graphs, "
    "or record with `capture`.",
    "graph_mismatch": "They get nothing from it. Pass a trace of the same model, mode and batch size.",
    "graph_shapes": "They get ops and modules, but no shapes or FLOPs. "
    "Pass the one capture of the batch size that ran.",
    "partial_step": "That is no step: its work counts in the totals, but in no figure per step.",
    "empty_iteration": "They are no iterations. If the engine did run them, their kernels were not recorded.",
    "stray_device": "That counts in the totals, but not in MFU, the verdict, findings or other figures per step.",
    "several_processes": "Their steps are taken as the same steps, and totals are summed over them. "
    "To compare ranks, keep one file for each and use `analyze ranks`.",
    "no_step_match": "Steps are detected as without it. See the range names with --table ranges.",
    "no_host_ops": "Kernels are classed by name; ops, modules, phases and FLOPs are unknown. "
    "Record with ProfilerActivity.CPU too.",
    "no_gpu_events": "Tables show CPU time, and shares of GPU time are unknown. "
    "If the job used a GPU, record with ProfilerActivity.CUDA.",
    "no_shapes": "FLOPs, MFU and the roofline need them. Record with record_shapes=True, or pass --flops-per-step, "
    "or --params with --tokens-per-step.",
    "unknown_device": "MFU and HFU need it. Pass --peak-tflops.",
    "partial_flops": "MFU and HFU are lower bounds. Pass --flops-per-step for the whole figure.",
    "rule_misfit": "The FLOPs and bytes of those calls are unknown. Fix the formula, or narrow the rule's op pattern; "
    "--table op_shapes shows the inputs.",
    "above_peak": "MFU, HFU and kernel efficiency may be too high.",
    "implausible_option": "MFU and HFU rest on it.",
    "unknown_events": "They are in no figure.",
    "newer_format": "Keys that this release knows are used. Upgrade kinetoscope to use the rest.",
    "no_layer_match": "Layers are unknown. See the range names with --table ranges.",
    "inferred_dependencies": "They are inferred from timing and order, so a prediction that moves work on one stream "
    "past another's is less sure. `capture` records them.",
    "beyond_peak": "Kernels cannot run that fast, unless they skip work that MFU counts, as causal attention does.",
    "no_effect": "It changes nothing.",
    "different_devices": "Part of the change comes from the hardware.",
    "different_options": "The profiler's own cost differs, so host time and idle time do not compare well.",
    "unlike_iterations": "Record both under the same load, or the comparison says little.",
    "too_few_steps": "Record three or more steps to tell a small change from noise.",
    "run_not_judged": "It is listed, and counts in no level.",
    "unreadable_trace": "The other traces still count.",
    "no_rank": "They are listed without one.",
    "duplicate_rank": "All are listed, and the first of each rank counts. Keep one job in each folder.",
    "not_a_worker": "They are listed, but count in no median and cannot be a straggler.",
    "start_skew": "Their profilers started at different times, so that wait is left out of the figures per step.",
    "missing_steps": "They are left out of the merged trace.",
    "unaligned_clock": "They keep their own clocks, which can be milliseconds apart between machines.",
    "missing_rank": "The straggler may be among them.",
    "unmatched_collectives": "Waiting time and the straggler rest on the ones that match.",
}
# A server's report leads with the hardware's limit and not with MFU.
_FOR_SERVERS = {
    "no_shapes": "The weights' size, FLOPs and the hardware's limit need them. Record with record_shapes=True.",
    "partial_flops": "TFLOP/s, MFU and the time at the compute peak count only those that are known.",
}


@dataclass(frozen=True)
class Notice:
    """A warning: a stable code, and a message for people."""

    code: str
    message: str


def notice(code: str, observation: str, *, is_serving: bool = False) -> Notice:
    consequences = CONSEQUENCES | _FOR_SERVERS if is_serving else CONSEQUENCES
    return Notice(code, f"{observation} {consequences[code]}")
