"""Throughput from what only a GPU's trace has: compiled code, graphs, and capture's metadata."""

import pytest

import analyze
from analyze.analysis.compare.comparison import TracePair
from analyze.analysis.compare.gate import diff_gate
from tests.builders import BF16
from tests.findings.loop import Loop

TABLE, WEIGHT = [1000, 64], [64, 64]
LOOKUP = "triton_red_fused_add_embedding_0"


class Job(Loop):
    def __init__(self, **facts):
        super().__init__()
        self.header["kinetoscope"] = {"format": 1, **facts}

    def typed(self, *integers):
        """Of the last op's arguments, these are indices."""
        op = next(event for event in reversed(self.events) if event["cat"] == "cpu_op")
        op["args"]["Input type"] = [
            "long int" if at in integers else BF16 for at in range(len(op["args"]["Input Dims"]))
        ]

    def eager(self, rows=4, length=100, gpu=1000):
        self.launch("aten::embedding", dims=[TABLE, [rows, length]])
        self.typed(1)
        self.launch("aten::linear", "gemm_bf16", gpu, dims=[[rows, length, 64], WEIGHT], seq=self._sequence)
        self.backward("MmBackward0", gpu)

    def compiled(self, arguments, integers, inside):
        with self.in_op("CompiledFunction", dims=arguments, seq=self._sequence):
            inside()
        self.typed(*integers)
        self.backward("CompiledFunctionBackward")

    def products(self, rows):
        self.gemms(3, dims=[[rows, 64], WEIGHT])

    def backward(self, node, gpu=1000):
        with self.in_node(node, self._sequence):
            self.launch("aten::mm", "gemm_bf16", gpu)
        self._sequence += 1

    def repeat(self, step):
        for _ in range(3):
            with self.one_step():
                step(self)
                self.update()
        return self


def counts(job, folder):
    summary = job.load(folder).summary
    return summary["tokens_per_step"], summary["samples_per_step"]


def test_compiled_code_may_repeat_its_lookup(tmp_path):
    def inside(job):
        for _ in range(2):
            job.launch(LOOKUP, LOOKUP, dims=[[4, 100], TABLE, [25]])
            job.typed(0, 2)
            job.products(400)

    arguments = [[1, 400], [4, 100], [1, 512], TABLE, WEIGHT]  # with buffers of positions
    job = Job().repeat(lambda job: job.compiled(arguments, (0, 1, 2), lambda: inside(job)))
    assert counts(job, tmp_path) == (400, 4)


def test_a_compiled_encoder_and_decoder(tmp_path):
    arguments = [[4, 100], [4, 30], TABLE]
    job = Job().repeat(lambda job: job.compiled(arguments, (0, 1), lambda: (job.products(400), job.products(120))))
    assert counts(job, tmp_path) == (520, 4)


def test_a_compiled_decoder_of_the_encoders_length_leaves_the_tokens_open(tmp_path):
    job = Job().repeat(lambda job: job.compiled([[4, 100], [4, 100], TABLE], (0, 1), lambda: job.products(400)))
    assert counts(job, tmp_path) == (None, 4)


@pytest.mark.parametrize(("data", "samples"), [([8, 50, 64], 8), ([400, 64], 400), ([8, 3200], None)])
def test_compiled_products_have_lost_the_dimensions_that_the_arguments_keep(tmp_path, data, samples):
    job = Job().repeat(lambda job: job.compiled([WEIGHT, data, [2, 9000]], (2,), lambda: job.products(400)))
    assert counts(job, tmp_path) == (None, samples)


@pytest.mark.parametrize(
    ("arguments", "integers", "kernel", "expected"),
    [
        ([TABLE, [4, 100], [1, 512]], (1, 2), "flash_fwd_kernel", (400, 4)),
        ([[900, 64], [2, 9000]], (1,), "gemm_bf16", (None, None)),  # a graph's edges
        ([[64, 3, 7, 7], [32, 3, 224, 224], [64, 64, 3, 3]], (), "gemm_bf16", (None, 32)),
    ],
)
def test_a_replayed_graph_shows_only_its_arguments(tmp_path, arguments, integers, kernel, expected):
    job = Job().repeat(lambda job: job.compiled(arguments, integers, lambda: job.launch(None, kernel, 1000)))
    assert counts(job, tmp_path) == expected


@pytest.mark.parametrize(("loaded", "samples"), [(4, 4), (2, None), (None, 4)])
def test_rows_are_no_samples_if_the_loader_gave_fewer(tmp_path, loaded, samples):
    job = Job(settings={"loaders": [{"batch_size": loaded}]}).repeat(Job.eager)
    assert counts(job, tmp_path) == (400, samples)


MASK = {"width": 100, "lengths": [100, 40, 30, 30]}


def test_padding_is_that_of_the_batches_that_were_trained_on(tmp_path):
    damaged = [{"width": 100, "lengths": [101] * 4}, {"width": 100, "lengths": []}, {"lengths": [1]}, "mask"]
    result = Job(masks=[MASK, {"width": 70, "lengths": [70] * 4}, *damaged]).repeat(Job.eager).load(tmp_path)
    assert (result.summary["padding_share"], result.summary["tokens_per_step"]) == (0.5, 400)
    assert result.table("padding").rows() == [(4, 100, 30, 100, 400, 200, 0.5)]
    assert "of the tokens in 1 batch" in result._repr_markdown_()


def test_much_padding_is_a_finding_in_the_frameworks_words(tmp_path):
    job = Job(masks=[MASK], settings={"frameworks": ["trainer"]}).repeat(lambda job: job.eager(gpu=10_000))
    found = job.findings(tmp_path)["padding"]
    assert 'train_sampling_strategy="group_by_length"' in found["fix"]
    assert "only to its longest row" not in found["fix"]
    # Sorted rows have 50 tokens and 70 / 50 / 2 of padding, where they had 100. Two GEMMs of 10 ms shrink with them.
    assert found["saving_us"] == pytest.approx(20_000 * (1 - 0.507), rel=0.1)


def test_rows_that_are_all_short_are_padded_to_a_fixed_length(tmp_path):
    job = Job(masks=[{"width": 100, "lengths": [20, 30, 40, 50]}]).repeat(Job.eager)
    assert job.findings(tmp_path)["padding"]["fix"].startswith("Pad each batch only to its longest row")


def test_compiled_code_is_offered_packing(tmp_path):
    job = Job(masks=[MASK]).repeat(lambda job: job.compiled([[4, 100], TABLE], (0,), lambda: job.products(400)))
    assert job.findings(tmp_path)["padding"]["fix"].startswith("Pack several samples")


def test_little_padding_is_no_finding(tmp_path):
    assert "padding" not in Job(masks=[{"width": 100, "lengths": [90] * 4}]).repeat(Job.eager).findings(tmp_path)


def pair(folder, base, new):
    return base.load(folder, "base.json"), new.load(folder, "new.json")


def test_a_job_that_only_pads_more_fails_the_gate(tmp_path):
    sides = pair(tmp_path, Job().repeat(Job.eager), Job().repeat(lambda job: job.eager(length=200, gpu=2000)))
    diff = analyze.diff(*sides)
    assert (diff.summary["verdict"], diff.summary["judged"]) == ("slower", "step_us")
    assert "a step has 800 tokens against 400, so the time per token changed by -" in diff._report.verdict
    comparison = TracePair(*(side._report for side in sides))
    assert diff_gate(comparison, 0.03).message.startswith("step_us got worse")
    assert diff_gate(comparison, 0.03, "tokens_per_s").status == "passed"


def test_shorter_batches_at_the_same_step_pass_the_gate(tmp_path):
    sides = pair(tmp_path, Job().repeat(Job.eager), Job().repeat(lambda job: job.eager(length=50)))
    assert diff_gate(TracePair(*(side._report for side in sides)), 0.03).status == "passed"


def test_a_diff_counts_tokens_without_padding_where_both_know_it(tmp_path):
    grouped = Job(masks=[{"width": 60, "lengths": [60] * 4}]).repeat(lambda job: job.eager(length=60))
    diff = analyze.diff(*pair(tmp_path, Job(masks=[MASK]).repeat(Job.eager), grouped))
    assert "240 tokens besides padding against 200, so the time per token changed by -16.7%" in diff._report.verdict


def test_stated_tokens_are_not_compared_with_inferred_ones(tmp_path):
    diff = analyze.diff(*pair(tmp_path, Job(tokens_per_step=200).repeat(Job.eager), Job().repeat(Job.eager)))
    row = diff.table("figures").filter(figure="tokens_per_s").row(0, named=True)
    assert row["base_value"] > 0
    assert (row["new_value"], diff.summary["verdict"]) == (None, "same")
