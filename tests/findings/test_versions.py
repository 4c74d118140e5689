import pytest

from analyze.analysis.findings import versions
from analyze.model.header import Header
from tests.builders import TraceBuilder, by
from tests.findings import test_group_rules, test_rules
from tests.serving.test_advice import weight_bound


@pytest.mark.parametrize(
    ("version", "variable", "grouped"),
    [
        ("2.4.0+cu121", "PYTORCH_CUDA_ALLOC_CONF", "torch._grouped_mm, after an upgrade to torch 2.8"),
        ("2.9.1", "PYTORCH_CUDA_ALLOC_CONF", "torch._grouped_mm"),
        ("2.11.0a0+git1234", "PYTORCH_ALLOC_CONF", "F.grouped_mm"),
        (None, "PYTORCH_CUDA_ALLOC_CONF", "F.grouped_mm in torch 2.10 or later, torch._grouped_mm from 2.8"),
    ],
)
def test_advice_fits_the_torch_that_recorded(version, variable, grouped):
    header = Header(torch_version=version)
    assert (versions.allocator_variable(header), versions.grouped_gemm(header)) == (variable, grouped)


# The releases are those in whose source each first appears.
@pytest.mark.parametrize(
    ("plant", "named", "last_without", "first_with"),
    [
        (test_group_rules.fsdp_prefetch, "set_modules_to_forward_prefetch", "2.4", "2.5"),
        (test_group_rules.tensor_parallel, "async tensor parallel", "2.4", "2.5"),
        (test_rules.recompute, "selective checkpointing", "2.4", "2.5"),
        (test_rules.unfused_optimizer, "Adagrad", "2.8", "2.9"),
    ],
)
def test_advice_names_only_what_that_torch_has(tmp_path, plant, named, last_without, first_with):
    def fix(release):
        trace = TraceBuilder(**({"kinetoscope": {"format": 1, "torch_version": f"{release}.1"}} if release else {}))
        plant(trace)
        return by(trace.load(tmp_path), "findings", "code", "fix")[plant.__name__]

    assert named not in fix(last_without)
    assert named in fix(first_with) and "or later" not in fix(first_with)
    assert named in fix(None) and f"(torch {first_with} or later)" in fix(None)


def test_vllm_is_told_to_quantise_by_the_name_that_is_not_deprecated(tmp_path):
    fixes = by(weight_bound(False).load(tmp_path), "findings", "code", "fix")
    assert "--quantization fp8_per_tensor" in fixes["weight_bound"]
