"""Every position in formulas.toml against the argument's name in the installed torch."""

import pytest

from analyze.names.formulas import formula_entry

torch = pytest.importorskip("torch")

FORMULAS = ("gemm:Matmul", "attention:Attention", "convolution:Convolution", "convolution:ConvolutionBackward")
NAMES = {
    "query": {"query"},
    "causal": {"is_causal", "custom_mask_type"},
    "mask": {"attn_bias", "attn_mask", "bias"},
    "offsets": {"cum_seq_q", "cu_seqlens_q", "offs"},
    "longest": {"max_q", "max_seqlen_q"},
    "window_left": {"window_size_left"},
    "window_right": {"window_size_right"},
    "left": {"self", "mat1", "batch1", "mat"},
    "right": {"mat2", "batch2", "vec", "tensor", "other"},
    "addend": {"self"},
} | {
    name: {name}
    for name in (
        "window_size",
        "stride",
        "padding",
        "dilation",
        "transposed",
        "output_padding",
        "groups",
        "output_mask",
    )
}
# A list has places for several releases, and must hold those of this one.
AMONG = {"cached": {"seqused_k", "seqlen_k", "block_table"}, "out_type": {"out_dtype"}}


def test_positions_name_the_right_arguments():
    checked = 0
    for schema in torch._C._jit_get_all_schemas():
        names = [argument.name for argument in schema.arguments]
        entry = formula_entry(schema.name, None, len(names)) if schema.name.startswith("aten::") else None
        if not entry or entry[0] not in FORMULAS:
            continue
        positions = entry[1]
        for key in positions.keys() & NAMES.keys():
            assert names[positions[key]] in NAMES[key], (str(schema), key)
            checked += 1
        for key, wanted in AMONG.items():
            if "addend" not in positions:  # there the dtype follows from the number of scalars
                found = {at for at, name in enumerate(names) if name in wanted}
                assert found <= set(positions.get(key, ())), (str(schema), key)
    assert checked > 100
