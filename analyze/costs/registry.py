"""Every cost formula. names/formulas.toml says which op has which, and where its arguments are."""

from functools import lru_cache
from importlib import import_module

from analyze.costs.matrix import MatrixFormula
from analyze.costs.traffic import TrafficFormula
from analyze.names.formulas import formula_entry

Formula = MatrixFormula | TrafficFormula

# Each is a module of this package and a class in it. A trace imports only those that its ops need.
FORMULAS = {
    "matmul": ("gemm", "Matmul"),
    "linear": ("gemm", "Linear"),
    "marlin": ("gemm", "Marlin"),
    "unknown_gemm": ("matrix", "MatrixFormula"),
    "convolution": ("convolution", "Convolution"),
    "convolution_backward": ("convolution", "ConvolutionBackward"),
    "attention": ("attention", "Attention"),
    "template": ("templates", "Template"),
    "engine_linear": ("transformer_engine", "EngineLinear"),
    "engine_attention": ("transformer_engine", "EngineAttention"),
    "engine_gemm": ("transformer_engine", "EngineGemm"),
    "generated": ("traffic", "Generated"),
    "inputs_only": ("traffic", "TrafficFormula"),
    "same_shape": ("traffic", "SameShape"),
    "broadcast": ("traffic", "Broadcast"),
    "comparison": ("traffic", "Comparison"),
}
_OPS_REMEMBERED = 4096  # more than torch has


@lru_cache(maxsize=_OPS_REMEMBERED)
def formula_for(op: str, work_class: str | None = None, input_count: int | None = None) -> Formula | None:
    entry = formula_entry(op, work_class, input_count)
    return None if entry is None else built(*entry)


def built(name: str, arguments: dict[str, object]) -> Formula:
    module, kind = FORMULAS[name]
    formula: Formula = getattr(import_module(f"analyze.costs.{module}"), kind)(**arguments)
    return formula
