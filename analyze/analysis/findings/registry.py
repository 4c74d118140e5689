"""Every rule, and what each finds in a trace."""

from collections.abc import Callable

from analyze.analysis.findings import (
    compile_rules,
    gpu_rules,
    group_rules,
    host_rules,
    launch_rules,
    serving_gpu_rules,
    serving_host_rules,
)
from analyze.analysis.findings.evidence import Evidence, Finding
from analyze.analysis.scope import Scope, once_for_steps

FindingRule = Callable[[Evidence], Finding | None]

_FOR_GROUPS: tuple[FindingRule, ...] = (
    group_rules.small_collectives,
    group_rules.reduce_every_microbatch,
    group_rules.fsdp_prefetch,
    group_rules.last_bucket,
    group_rules.tensor_parallel,
    group_rules.pipeline_bubble,
)
# A rule's function name is its finding's code. Of two that save the same, the earlier is advised.
_FOR_LOOPS: tuple[FindingRule, ...] = (
    host_rules.dataloader,
    host_rules.pageable_copy,
    host_rules.allocator,
    host_rules.sync,
    launch_rules.unfused_optimizer,
    launch_rules.expert_loop,
    host_rules.warmup,
    compile_rules.recompilation,
    compile_rules.graphs_not_replayed,
    compile_rules.graph_break,
    compile_rules.compile_overhead,
    launch_rules.launch_bound,
    host_rules.host_pause,
    gpu_rules.no_tensor_cores,
    gpu_rules.misaligned_gemm,
    gpu_rules.unfused_attention,
    gpu_rules.attention_mask,
    gpu_rules.elementwise_chain,
    gpu_rules.recompute,
    *_FOR_GROUPS,
    gpu_rules.exposed_communication,
    host_rules.profiler_overhead,
)
# Where a code is in both lists, the same fault has advice of its own here.
_FOR_ENGINES: tuple[FindingRule, ...] = (
    serving_host_rules.launch_bound,
    serving_host_rules.eager_prefill,
    serving_host_rules.sync,
    serving_host_rules.scheduler,
    host_rules.allocator,
    host_rules.warmup,
    compile_rules.recompilation,
    launch_rules.expert_loop,
    gpu_rules.no_tensor_cores,
    gpu_rules.misaligned_gemm,
    serving_gpu_rules.prefill_stall,
    serving_gpu_rules.graph_padding,
    serving_gpu_rules.weight_bound,
    serving_gpu_rules.exposed_communication,
    host_rules.profiler_overhead,
)
# With no engine, the model's code is the user's to change.
_FOR_OWN_GENERATION: tuple[FindingRule, ...] = (
    *_FOR_ENGINES,
    host_rules.pageable_copy,
    compile_rules.graphs_not_replayed,
    compile_rules.graph_break,
    compile_rules.compile_overhead,
    gpu_rules.unfused_attention,
    gpu_rules.elementwise_chain,
)
_WITHOUT_GPU = (
    host_rules.dataloader,
    host_rules.warmup,
    group_rules.small_collectives,
    group_rules.reduce_every_microbatch,
    group_rules.pipeline_bubble,
)
RULES = (*_FOR_LOOPS, *_FOR_OWN_GENERATION)
FIXES = tuple(dict.fromkeys(rule.__name__ for rule in RULES))


@once_for_steps
def findings_of(scope: Scope) -> dict[str, Finding]:
    """By code: all that apply to this workload, however little they would save."""
    linked, evidence = scope.linked, Evidence(scope)
    by_workload = {"graph_capture": (), "serving": _FOR_ENGINES if linked.engine else _FOR_OWN_GENERATION}
    rules = by_workload.get(linked.workload, _FOR_LOOPS)
    usable = (rule for rule in rules if scope.launches.height or rule in _WITHOUT_GPU)
    if linked.exchanges.is_empty():
        usable = (rule for rule in usable if rule not in _FOR_GROUPS)
    return {rule.__name__: finding for rule in usable if (finding := rule(evidence))}
