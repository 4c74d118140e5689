"""Rules files of version 2, which give FLOPs and bytes."""

import pytest

import analyze
from analyze.model.inputs import Inputs
from analyze.names.arithmetic import MisfitError, parse
from analyze.names.rules import load_rules
from tests.builders import TraceBuilder, by, codes
from tests.costs.calls import BYTE, only, recorded, run, tensor

ARGUMENTS = [[2, 8, 64], tensor(BYTE, 100, 32), 3, "[5, 7]", True, "0.25"]
INPUTS = Inputs(*recorded(ARGUMENTS).values())
GEMM = "[[rule]]\nclass = 'gemm'\nop = '^mine::w4'\n"


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("2 * numel(0) * dim(1, 0)", 204_800),
        ("nbytes(0) + nbytes(1)", 2048 + 3200),
        ("dim(0, -1) ** 2 // value(2) % 1000", 365),
        ("value(3, 0) * value(3, -1) - value(4)", 34),
        ("value(5) * 1e3", 250),
        ("ceil(dim(1, 0) / 64) * min(4, 9, 6) + max(-1, 0)", 8),
        ("3 ** 8 * 1_000_000_000_000 +\n 1", 6561 * 10**12 + 1),
    ],
)
def test_arithmetic(text, result):
    assert parse(text, "here").of(INPUTS) == result


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("dim(9, 0)", "input 9 is no tensor"),
        ("dim(1, 2)", "input 1 has no axis 2"),
        ("value(0)", "input 0 is no number"),
        ("value(3)", "input 3 is no number"),
        ("value(3, 2)", "no list with a number at 2"),
        ("1 / (value(2) - 3)", "divides by 0"),
        ("1 - numel(0)", "the result is -"),
        ("1e30", "the result is 1e"),
        ("((numel(0) ** 8) ** 8) ** 8", "too large"),
        ("ceil(1e999)", "too large"),
    ],
)
def test_arithmetic_that_does_not_fit(text, cause):
    with pytest.raises(MisfitError, match=f"here: .*{cause}"):
        parse(text, "here").of(INPUTS)


def rules_file(tmp_path, text):
    (tmp_path / "rules.toml").write_text(text, encoding="utf-8")
    return tmp_path / "rules.toml"


def with_rules(tmp_path, text, trace=None):
    trace = trace or run(TraceBuilder(), "mine::w4", ARGUMENTS, "kernel")
    return trace.load(tmp_path, rules=rules_file(tmp_path, f"version = 2\n{text}"))


@pytest.mark.parametrize(("line", "precision"), [("", "bf16"), ("precision = 'INT8'", "int8")])
def test_a_rule_gives_flops_and_bytes(tmp_path, line, precision):
    result = with_rules(tmp_path, f"{GEMM}flops = '2 * numel(0) * dim(1, 0)'\nbytes = 5000\n{line}")
    assert only(result, "roofline", "executed_flops", "moved_bytes", "precision") == (204_800, 5000, precision)
    assert (result.summary["model_flops"], result.summary["gemm_share"], codes(result)) == (204_800, 1, [])


def test_a_rule_gives_bytes_alone(tmp_path):
    result = with_rules(tmp_path, "[[rule]]\nclass = 'elementwise'\nop = 'w4'\nbytes = '2 * nbytes(0)'")
    assert (only(result, "roofline", "moved_bytes"), result.summary["model_flops"]) == (4096, 0)


def test_a_rule_overrules_the_ops_inside_and_the_built_in_formula(tmp_path):
    trace = TraceBuilder()
    trace.op("mine::w4", -1, 12)["args"] |= recorded(ARGUMENTS)
    trace.run("aten::mm", dims=[[2, 3], [3, 5]])
    trace.run("aten::bmm", dims=[[7, 2, 3], [7, 3, 5]])
    text = f"{GEMM}flops = 1000\n[[rule]]\nclass = 'attention'\nop = 'bmm'\nflops = 'numel(0)'"
    assert by(with_rules(tmp_path, text, trace), "efficiency", "class", "flops") == {"gemm": 1000, "attention": 42}


def test_with_a_kernel_pattern_only_kernels_of_its_class_are_its_time(tmp_path):
    trace = run(TraceBuilder(), "mine::w4", ARGUMENTS, "product", gpu=7)
    trace.kernel("prepare", 20, 100, launch=5)
    assert only(with_rules(tmp_path, f"{GEMM}kernel = 'product'\nflops = 1", trace), "efficiency", "gpu_us") == 7


@pytest.mark.parametrize(("work_class", "key"), [("gemm", "flops"), ("memory", "bytes")])
def test_a_formula_that_does_not_fit_gives_unknown_and_a_warning(tmp_path, work_class, key):
    trace = run(run(TraceBuilder(), "mine::w4", ARGUMENTS, "kernel"), "mine::w4", [[4, 4]], "kernel")
    trace.run("mine::w4", "kernel")
    result = with_rules(tmp_path, f"[[rule]]\nclass = '{work_class}'\nop = 'w4'\n{key} = 'dim(0, 2)'", trace)
    said = [warning["message"] for warning in result.warnings if warning["code"] == "rule_misfit"]
    assert f"rule 1's {key} in rules.toml: input 0 has no axis 2, in 1 call such as mine::w4 on bf16[4,4]" in said[0]
    assert "has no shapes" in said[1]
    assert only(result, "roofline", "calls") == 1


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (f"{GEMM}flops = '2 * (3'", "rule 1's flops is not arithmetic"),
        (f"{GEMM}flops = '2 * M'", "has 'M', which is not allowed. Use numbers"),
        (f"{GEMM}flops = 'len(0)'", "not allowed"),
        (f"{GEMM}flops = 'dim(0, 0).real'", "not allowed"),
        (f"{GEMM}flops = '2 ^ 3'", "not allowed"),
        (f"{GEMM}flops = 'dim(0)'", r"Write it like dim\(0, -1\)"),
        (f"{GEMM}flops = 'numel(-1)'", "inputs count from 0"),
        (f"{GEMM}flops = 'min(1)'", "Write it like min"),
        (f"{GEMM}flops = '9 ** 9 ** 9'", "a whole number up to 8"),
        (f"{GEMM}flops = '{'1+' * 300}1'", "longer than 500"),
        (f"{GEMM}flops = '{'-' * 200}1'", "more than 64 steps"),
        (f"{GEMM}flops = [1]", "Write arithmetic in quotes"),
        (f"{GEMM}bytes = 1", "no flops"),
        (f"{GEMM}flops = 1\nprecision = 'int4'", "unknown precision"),
        ("[[rule]]\nclass = 'gemm'\nkernel = 'x'\nflops = 1", "only ops have shapes"),
        ("[[rule]]\nclass = 'memory'\nop = 'x'\nflops = 1", "give only bytes"),
    ],
)
def test_bad_formulas(tmp_path, text, says):
    with pytest.raises(analyze.AnalyzeError, match=rf"rules\.toml: .*{says}"):
        with_rules(tmp_path, text)


@pytest.mark.parametrize("version", ["version = 1\n", ""])
def test_version_1_still_classes_and_learns_how_to_get_costs(tmp_path, version):
    trace = run(TraceBuilder(), "mine::w4", ARGUMENTS, "kernel")
    summary = trace.load(tmp_path, rules=rules_file(tmp_path, version + GEMM)).summary
    assert (summary["gemm_share"], summary["gemm_flops"]) == (1, None)
    with pytest.raises(analyze.AnalyzeError, match="Write `version = 2`"):
        load_rules(rules_file(tmp_path, f"{version}{GEMM}flops = 1"))


def test_costs_are_in_the_cache_key(tmp_path):
    lines = ["flops = 1", "flops = 2", "flops = 1\nbytes = 1", "flops = 1\nprecision = 'fp8'"]
    assert len({load_rules(rules_file(tmp_path, f"version = 2\n{GEMM}{line}"))[0].key for line in lines}) == len(lines)
