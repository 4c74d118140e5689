"""Which modules get a range by default, and of what category."""

import re
from collections.abc import Callable

from torch import nn

from .paths import children

Categorize = Callable[[str, nn.Module], "str | None"]

# Category, pattern for the end of the path, pattern for the end of the class name. The first match wins.
_RULES = [
    (category, re.compile(rf"(^|\.)({path})$", re.IGNORECASE), re.compile(rf"({class_name})(V\d)?$"))
    for category, path, class_name in [
        ("lora", r"lora(_\w+(\.\w+)?)?", r"^LoRA|^Lora"),
        ("mhc", r"hc_head|(attn|ffn)_hc", r"HyperConnections?|HyperHead"),
        ("indexer", r"indexer", r"Indexer"),
        ("compressor", r"compressor", r"Compressor"),
        ("grouped_output_a", r"o_a_proj|wo_a", r"(?!)"),
        ("shared_expert", r"shared_(experts?|mlp)", r"SharedExperts?"),
        ("experts", r"(routed_|local_)?experts(\.(expert_)?\d+)?", r"Experts"),
        ("router", r"router|(moe|block_sparse_moe)\.gate", r"Router|Mo[eE]Gate|Gating"),
        ("norm", r"(?!)", r"Norm(\d[dP]|Gated)?"),
        ("embedding", r"(patch|pos)_embed|conv_proj", r"Embed(dings?)?|EmbeddingBag"),
        ("attention", r"(self_|cross_)?(attn|attention)", r"Attention|Attn|MLA"),
        ("mlp", r"mlp|ffn|feed_forward|moe", r"MLP|Mlp|FeedForward|FFN?|FFNLayer|Mo[eE](Block)?"),
        ("head", r"lm_head|^(heads?|classifier|fc|score|output)", r"LMHead|ClassificationHead"),
    ]
]
_NUMBERED = re.compile(r"(^|\.|layer_?|block_?)\d+$")
_NOT_A_LAYER = re.compile(r"Conv(\dd)?(Layer|Norm|B[Nn])|PatchMerging|Downsample|SE(Layer|Module)|SqueezeExcit")
_IN_LAYER_LIST = re.compile(r"(^|\.)(layers|blocks)\.\d+$")


def default_category(path: str, module: nn.Module) -> str | None:
    """The category of a module's range, judged by its dotted path and class name; None for no range."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterDict | nn.Identity):
        return None  # they do no work
    class_name = type(module).__name__
    for category, path_pattern, class_pattern in _RULES:
        if path_pattern.search(path) or class_pattern.search(class_name):
            return category
    if path.endswith("mlp.gate") and getattr(module, "out_features", 0) < getattr(module, "in_features", 0):
        return "router"  # a gated MLP's gate widens its input, a router narrows it
    return "layer" if _is_layer(path, module) else None


def _is_layer(path: str, module: nn.Module) -> bool:
    """A numbered module with parts of its own, unless it is a stage that holds further layers."""
    if not _NUMBERED.search(path) or not any(children(path, module)) or _NOT_A_LAYER.search(type(module).__name__):
        return False
    if isinstance(module, nn.Sequential) and not _IN_LAYER_LIST.search(path):
        return False
    return not _holds_layer(path, module)


def _holds_layer(path: str, module: nn.Module) -> bool:
    for child_path, child in children(path, module):
        category = default_category(child_path, child)
        if category == "layer" or (category is None and _holds_layer(child_path, child)):
            return True
    return False
