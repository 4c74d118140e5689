"""Every rule, and what each finds in a trace."""

from collections.abc import Callable

from analyze.analysis.findings import compile_rules, gpu_rules, host_rules, launch_rules
from analyze.analysis.findings.evidence import Evidence, Finding

FindingRule = Callable[[Evidence], Finding | None]

# A rule's function name is its finding's code. Of two that save the same, the earlier is advised.
RULES: tuple[FindingRule, ...] = (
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
    gpu_rules.exposed_communication,
    host_rules.profiler_overhead,
)
FIXES = tuple(rule.__name__ for rule in RULES if rule is not host_rules.profiler_overhead)
_WITHOUT_GPU = (host_rules.dataloader, host_rules.warmup)


def apply_rules(evidence: Evidence) -> dict[str, Finding]:
    """By code: all that apply, however little they would save."""
    rules = RULES if evidence.scope.launches.height else _WITHOUT_GPU
    return {rule.__name__: finding for rule in rules if (finding := rule(evidence))}
