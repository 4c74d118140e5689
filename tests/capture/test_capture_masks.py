"""The lengths of a batch's rows, from its masks."""

import weakref
from collections import Counter, UserDict

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import capture
from capture import masks


def mask_of(*lengths, width=6, dtype=torch.int64):
    return (torch.arange(width) < torch.tensor(lengths)[:, None]).to(dtype)


class Masked(nn.Module):
    """Its layers pass the mask on."""

    def __init__(self, depth=1):
        super().__init__()
        self.linear, self.inner = nn.Linear(2, 2), Masked(depth - 1) if depth else None

    def forward(self, x, attention_mask=None, **others):
        return self.linear(x if self.inner is None else self.inner(x, attention_mask=attention_mask))


@pytest.fixture
def traced(tmp_path, read):
    """Steps 1 and 2, of those that `step` makes from its model and its number."""

    def trace(step, **options):
        model = Masked()
        with capture.Window(tmp_path, model=model, start=1, steps=2, **options) as window:
            for number in range(3):
                step(model, number)
                window.step()
        return read(tmp_path / "trace.pt.trace.json.gz")

    return trace


def lengths(trace):
    return [(mask["width"], mask["lengths"]) for mask in trace.facts.get("masks", [])]


X = torch.ones(2)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool])
def test_each_traced_batch_counts_once(traced, dtype):
    trace = traced(lambda model, step: model(X, attention_mask=mask_of(6, step, dtype=dtype)))
    assert lengths(trace) == [(6, [6, 1]), (6, [6, 2])]


def test_a_mask_by_position_that_is_cut_from_a_wider_one(traced):
    wide = mask_of(9, 3, width=9) * 2  # as packed rows number their sequences
    assert lengths(traced(lambda model, step: model(X, wide[:, : 4 + step]))) == [(5, [5, 3]), (6, [6, 3])]


def test_torchs_own_masks_mark_the_padding(traced):
    mask = ~mask_of(6, 2, dtype=torch.bool)
    assert lengths(traced(lambda model, _: model(X, src_key_padding_mask=mask))) == [(6, [6, 2])]


def test_a_buffer_that_is_filled_again(traced):
    buffer = mask_of(0, 0)
    trace = traced(lambda model, step: model(X, attention_mask=buffer.copy_(mask_of(step, 4))))
    assert lengths(trace) == [(6, [1, 4]), (6, [2, 4])]


def test_an_evaluation_is_left_out(traced):
    def step(model, _):
        model(X, attention_mask=mask_of(5, 4))
        with torch.no_grad():
            model(X, attention_mask=mask_of(1, 1))

    assert lengths(traced(step)) == [(6, [5, 4])] * 2


def test_what_is_no_mask_of_padding(traced):
    labels, others = torch.tensor([[-100, -100, 7]]), [mask_of(3, dtype=torch.float32), mask_of(3)[None], None]
    trace = traced(lambda model, _: [model(X, attention_mask=other, labels=labels) for other in others])
    assert "masks" not in trace.facts


@pytest.mark.parametrize("wrap", [dict, UserDict, lambda batch: [batch, 0]])
def test_a_loaders_batches_from_the_warm_up_on(traced, wrap):
    def collate(rows):
        return wrap({"input_ids": torch.full((2, 6), 987654321), "attention_mask": mask_of(*rows)})

    batches = iter(DataLoader([1, 2, 3, 4, 5, 6], batch_size=2, collate_fn=collate))
    trace = traced(lambda model, _: (next(batches), model(X)), modules=False)
    assert lengths(trace) == [(6, [1, 2]), (6, [3, 4]), (6, [5, 6])]
    assert "987654321" not in str(trace.facts)


def test_reading_runs_no_op_and_keeps_no_tensor(traced):
    def step(name):
        def run(model, _):
            mask = mask_of(3, 4)
            model(X, **{name: mask})
            gone = weakref.ref(mask)
            del mask
            assert gone() is None

        return run

    read, unread = traced(step("attention_mask")), traced(step("another_name"))
    assert lengths(read)
    assert Counter(read.names("aten::")) == Counter(unread.names("aten::"))


@pytest.mark.parametrize(("is_overwritten", "expected"), [(False, [(6, [2, 4])]), (True, [])])
def test_off_the_host_only_a_mask_that_the_job_still_has_is_read(traced, monkeypatch, is_overwritten, expected):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    read, kept = [], []
    monkeypatch.setattr(masks, "_bytes_of", lambda tensor, real=masks._bytes_of: read.append(1) or real(tensor))

    def step(model, number):
        kept[:] = [mask_of(number, 4)]
        model(X, attention_mask=kept[0])
        assert not read
        if is_overwritten:
            kept[0].zero_()

    assert lengths(traced(step)) == expected
