"""Costs that a user's rule gives."""

from collections.abc import Sequence

from analyze.costs.matrix import MatrixCost, MatrixFormula
from analyze.model.dtypes import short_name
from analyze.model.inputs import Inputs
from analyze.names.rules import ClassRule, costing_rule


class OwnFormula(MatrixFormula, frozen=True):
    """Its `cost` raises `MisfitError` where the rule's arithmetic does not fit the inputs."""

    is_overruling = True
    rule: ClassRule
    work_class: str = "gemm"
    does_more: bool = False

    def cost(self, inputs: Inputs) -> MatrixCost | None:
        if self.rule.flops is None:
            return None
        flops = self.rule.flops.of(inputs)
        return MatrixCost(flops, flops, self.rule.bytes.of(inputs) if self.rule.bytes else None)

    def precision(self, inputs: Inputs) -> str | None:
        return self.rule.precision or next((short_name(inputs.dtype(position)) for position in inputs.tensors()), None)


def own_formula(op: str, rules: Sequence[ClassRule]) -> OwnFormula | None:
    rule = costing_rule(op, rules)
    return OwnFormula(rule, rule.label, rule.kernel is not None) if rule and rule.flops else None
