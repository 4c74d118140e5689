"""Work that runs at full speed, and whose result nothing uses."""

import pytest
from pytest import approx

from tests.findings.loop import Loop
from tests.findings.test_unexplained import MATRIX, MATRIX_US

LOGITS = [8, 512, 64_000]


def with_gradients(passes, update_us, other_op="aten::view"):
    """Each pass stores 1 GiB."""
    trace = Loop()
    for _ in range(2):
        with trace.one_step():
            for _ in range(passes):
                trace.train()
                with trace.in_op("autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"):
                    trace.op("torch::autograd::AccumulateGrad", trace.now, 0.1, dims=[[16, *MATRIX]], dtype="float")
            trace.during(other_op, 1, "cpu_op")
            with trace.inside("Optimizer.step#SGD.step"):
                trace.launch("aten::_fused_sgd_", "multi_tensor_apply_kernel<FusedSgdMathFunctor>", update_us)
    return trace


def test_an_update_too_short_for_the_gradients_shows_that_most_are_unused(tmp_path):
    found = with_gradients(1, 20).findings(tmp_path)["unused_gradients"]
    assert "1 GiB" in found["evidence"] and 3900 < found["saving_us"] < 4000


def test_accumulated_gradients_are_used(tmp_path):
    assert not with_gradients(8, round(3 * 16 * MATRIX_US)).findings(tmp_path)


@pytest.mark.parametrize("op", ["aten::_sparse_coo_tensor_unsafe", "aten::_amp_foreach_non_finite_check_and_unscale_"])
def test_an_update_of_sparse_gradients_or_one_that_is_skipped_is_short_for_a_reason(tmp_path, op):
    assert "unused_gradients" not in with_gradients(1, 20, op).findings(tmp_path)


def with_table(rows, other_op="aten::view", other_dims=None):
    """A step looks up 1,000 rows. The update of 9 ms is nine tenths the table's, by bytes."""
    trace, table = Loop(), [rows, 900]
    for _ in range(2):
        with trace.one_step():
            with trace.in_op("aten::embedding", dims=[table, [10, 100]], dtype="float"):
                trace.launch("aten::index_select", "indexSelectLargeIndex")
            trace.launch(other_op, "gemm_bf16" if other_dims else "some_kernel", dims=other_dims)
            trace.train()
            with trace.in_node("EmbeddingBackward0"):
                trace.launch("aten::fill_", "FillFunctor", 1000, dims=[table], dtype="float")
            for shape in table, [rows, 100]:
                with trace.in_op("autograd::engine::evaluate_function: torch::autograd::AccumulateGrad"):
                    trace.op("torch::autograd::AccumulateGrad", trace.now, 0.1, dims=[shape], dtype="float")
            with trace.inside("Optimizer.step#AdamW.step"):
                trace.launch("aten::_fused_adamw_", "multi_tensor_apply_kernel<FusedAdamMathFunctor>", 9000)
    return trace


def test_a_table_of_which_few_rows_are_looked_up_is_told_to_be_sparse(tmp_path):
    found = with_table(100_000).findings(tmp_path)["dense_embedding"]
    assert "1.0% of 100,000 rows" in found["evidence"] and "changes the maths" in found["fix"]
    assert found["saving_us"] == approx(0.99 * (1000 + 0.9 * 9000), rel=0.01)


@pytest.mark.parametrize(
    "trace",
    [
        with_table(2000),
        with_table(100_000, "aten::mm", [[8, 900], [900, 100_000]]),
        with_table(100_000, "aten::_sparse_coo_tensor_unsafe"),
    ],
    ids=["half of its rows", "tied to the head", "sparse already"],
)
def test_other_tables_are_left_dense(tmp_path, trace):
    assert "dense_embedding" not in trace.findings(tmp_path)


def with_logits(*slices, reader=None, module="lm_head"):
    """The head takes 8 ms and scaling its result 2 ms. Each slice is an op and the values of its arguments."""

    def head(trace):
        with trace.inside(f"module/linear/{module}"):
            trace.gemms(1, 8000, dims=[[8 * 512, 4096], [4096, 64_000]])
        trace.launch("aten::mul", "vectorized_elementwise_kernel", 2000, dims=[LOGITS])
        for op, *values in slices:
            trace.op(op, trace.now, 1, dims=[LOGITS], values=dict(enumerate(map(str, values), 1)))
            trace.pause(2)
        if reader:
            trace.launch(*reader, 500, dims=[LOGITS])

    return Loop().steps(before=head)


@pytest.mark.parametrize(
    ("slices", "read"),
    [
        ([("aten::select", 1, -1)], 1 / 512),
        ([("aten::slice", 0, 0, 2**63 - 1, 1), ("aten::slice", 1, -64, 2**63 - 1, 1)], 1 / 8),
    ],
)
def test_a_product_of_which_only_a_slice_is_read(tmp_path, slices, read):
    found = with_logits(*slices).findings(tmp_path)["unread_result"]
    assert found["saving_us"] == approx(10_000 * (1 - read), rel=0.01)
    assert found["module"] == "lm_head" and "logits_to_keep=1" in found["fix"]


def test_only_a_language_models_head_has_logits_to_keep(tmp_path):
    found = with_logits(("aten::select", 1, 0), module="scores").findings(tmp_path)["unread_result"]
    assert "logits_to_keep" not in found["fix"]


@pytest.mark.parametrize(
    "trace",
    [
        with_logits(),
        with_logits(("aten::select", 1, -1), reader=("aten::_log_softmax", "cunn_SoftMaxForward")),
        with_logits(("aten::select", 1, -1), ("aten::slice", 1, 0, -1, 1)),
        with_logits(*(("aten::select", 0, row) for row in range(8))),
        with_logits(("aten::select",)),
    ],
    ids=["no slice", "a loss reads it all", "a shifted slice", "every row in turn", "arguments not recorded"],
)
def test_a_result_that_may_be_read_whole_is_not_called_unread(tmp_path, trace):
    assert "unread_result" not in trace.findings(tmp_path)
