import pytest

from tests.builders import TraceBuilder, by
from tests.findings import test_group_rules, test_rules
from tests.serving.test_advice import weight_bound


def unfused_optimizer(trace):
    test_rules.unfused_optimizer(trace, name="Adagrad")


def advice(folder, plant, version):
    trace = TraceBuilder(**({"kinetoscope": {"format": 1, "torch_version": version}} if version else {}))
    plant(trace)
    return by(trace.load(folder), "findings", "code", "fix")[plant.__name__]


@pytest.mark.parametrize(
    ("version", "variable", "grouped"),
    [
        ("2.4.0+cu121", "PYTORCH_CUDA_ALLOC_CONF", "torch._grouped_mm, after an upgrade to torch 2.8"),
        ("2.9.1", "PYTORCH_CUDA_ALLOC_CONF", "torch._grouped_mm"),
        ("2.11.0a0+git1234", "PYTORCH_ALLOC_CONF", "F.grouped_mm"),
        (None, "PYTORCH_CUDA_ALLOC_CONF", "F.grouped_mm in torch 2.10 or later, torch._grouped_mm from 2.8"),
    ],
)
def test_advice_fits_the_torch_that_recorded(tmp_path, version, variable, grouped):
    assert f" {variable}=" in advice(tmp_path, test_rules.allocator, version)
    assert f"({grouped};" in advice(tmp_path, test_rules.expert_loop, version)


# The releases are those in whose source each first appears.
@pytest.mark.parametrize(
    ("plant", "named", "last_without", "first_with"),
    [
        (test_group_rules.fsdp_prefetch, "set_modules_to_forward_prefetch", "2.4", "2.5"),
        (test_group_rules.tensor_parallel, "async tensor parallel", "2.4", "2.5"),
        (test_rules.recompute, "selective checkpointing", "2.4", "2.5"),
        (unfused_optimizer, "fused=True", "2.8", "2.9"),
    ],
)
def test_advice_names_only_what_that_torch_has(tmp_path, plant, named, last_without, first_with):
    old, new, unknown = (advice(tmp_path, plant, release) for release in (f"{last_without}.1", f"{first_with}.1", None))
    assert named not in old
    assert named in new and "or later" not in new
    assert named in unknown and f"(torch {first_with} or later)" in unknown


def test_flex_attention_is_named_with_the_upgrade_that_it_takes(tmp_path):
    assert "(after an upgrade to torch 2.5)" in advice(tmp_path, test_rules.attention_mask, "2.4.1")
    assert "use flex_attention with" in advice(tmp_path, test_rules.attention_mask, "2.5.1")


def test_vllm_is_advised_to_quantise_by_the_name_that_is_not_deprecated(tmp_path):
    fixes = by(weight_bound(False).load(tmp_path), "findings", "code", "fix")
    assert "--quantization fp8_per_tensor" in fixes["weight_bound"]
