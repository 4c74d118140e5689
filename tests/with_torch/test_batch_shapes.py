"""Tokens and samples from the shapes in real traces, against the batches that the loops were given."""

import pytest
import torch
from torch import nn
from torch.profiler import profile, record_function
from torch.utils.checkpoint import checkpoint

import analyze
from analyze.analysis.metrics.throughput import throughput_of

WIDTH = 16


def ids(*shape):
    return torch.randint(50, shape)


def layer(batch_first=True):
    return nn.TransformerEncoderLayer(WIDTH, 2, 32, dropout=0, batch_first=batch_first)


class Text(nn.Module):
    """Positions and types come before the tokens, and the table of positions is the largest."""

    def __init__(self, reentrant=None):
        super().__init__()
        self.positions, self.types, self.words = (nn.Embedding(rows, WIDTH) for rows in (128, 2, 50))
        self.layers, self.head, self.reentrant = nn.ModuleList([layer(), layer()]), nn.Linear(WIDTH, 50), reentrant

    def forward(self, tokens):
        x = self.positions(torch.arange(tokens.shape[1])) + self.types(tokens * 0) + self.words(tokens)
        for one in self.layers:
            x = one(x) if self.reentrant is None else checkpoint(one, x, use_reentrant=self.reentrant)
        return self.head(x)


@pytest.fixture
def counted(tmp_path):
    """Tokens and samples per step, the batch, and the passes for each update, over two steps."""

    def count(step, *models, **options):
        optimizer = torch.optim.SGD(nn.ModuleList(models).parameters(), lr=0) if models else None
        with profile(record_shapes=True) as profiler:
            for number in range(2):
                with record_function(f"ProfilerStep#{number}"):
                    step(number)
                    if optimizer:
                        optimizer.step()
        profiler.export_chrome_trace(str(tmp_path / "trace.json"))
        count.result = analyze.load(tmp_path / "trace.json", cache=False, **options)
        return throughput_of(count.result._source.scope())[:4]

    return count


def test_dynamic_padding_and_accumulation(counted):
    model, lengths = Text(), [(5, 7), (9, 11)]
    found = counted(lambda step: [model(ids(3, length)).sum().backward() for length in lengths[step]], model)
    assert found == (3 * (5 + 7 + 9 + 11) / 2, 6, 3, 2)
    summary = counted.result.summary
    assert (summary["tokens_source"], summary["samples_source"], summary["padding_share"]) == (*["inferred"] * 2, None)
    assert summary["tokens_per_s"] == pytest.approx(48 / summary["step_us"] * 1e6)
    assert "48 a step, inferred from shapes" in counted.result._repr_markdown_()


def test_a_stated_count_wins(counted):
    model = Text()
    assert counted(lambda _: model(ids(3, 5)).sum().backward(), model, tokens_per_step=12) == (12, 3, 3, 1)
    assert counted.result.summary["tokens_source"] == "stated"


@pytest.mark.parametrize("reentrant", [True, False])
def test_reruns_count_once(counted, reentrant):
    model = Text(reentrant)
    assert counted(lambda _: model(ids(3, 5)).sum().backward(), model) == (15, 3, 3, 1)


@pytest.mark.parametrize("evaluates_first", [True, False])
def test_an_evaluation_does_not_count_even_if_the_embedding_is_frozen(counted, evaluates_first):
    model = Text().requires_grad_(False)
    model.layers[1].requires_grad_(True)

    def step(number):
        parts = [lambda: model(ids(3, 5)).sum().backward(), torch.no_grad()(lambda: model(ids(8, 9)))]
        for part in parts[:: -1 if evaluates_first else 1] if number == 0 else parts[:1]:
            part()

    assert counted(step, model) == (15, 3, 3, 1)


def test_a_teacher_does_not_count(counted):
    teacher, model = nn.Sequential(nn.Embedding(60, WIDTH), layer(), nn.Linear(WIDTH, 50)).requires_grad_(False), Text()
    assert counted(lambda _: (teacher(x := ids(3, 5)) - model(x)).sum().backward(), model) == (15, 3, 3, 1)


def test_encoder_and_decoder_share_their_samples(counted):
    words, biases = nn.Embedding(50, WIDTH), nn.Embedding(32, 1)
    encoder, decoder = layer(), nn.TransformerDecoderLayer(WIDTH, 2, 32, batch_first=True)

    def step(_):
        memory = encoder(words(ids(6, 6)))
        bias = biases(ids(6, 6) % 32)  # as many indices as there are tokens
        decoder(words(ids(6, 4)), memory + bias).sum().backward()

    assert counted(step, words, biases, encoder, decoder) == (6 * 6 + 6 * 4, 6, 6, 1)
    alike = nn.Sequential(words, encoder), nn.Sequential(words, encoder, encoder)
    assert counted(lambda _: [stack(ids(6, 4)) for stack in alike]) == (48, 6, 6, 1)


def test_forward_passes_ahead_of_their_backward_passes(counted):
    model = Text()
    assert counted(lambda _: [loss.backward() for loss in [model(ids(2, 5)).sum() for _ in "abc"]], model) == (
        30,
        6,
        2,
        3,
    )


@pytest.mark.parametrize(
    "mixer", [lambda: layer(batch_first=False), lambda: nn.LSTM(WIDTH, WIDTH), lambda: nn.GRU(WIDTH, 8)]
)
def test_the_length_may_come_first(counted, mixer):
    model = nn.Sequential(nn.Embedding(50, WIDTH), mixer())
    assert counted(lambda _: model(ids(7, 3))[0].sum().backward(), model) == (21, 3, 3, 1)


def test_a_flat_row_of_tokens_has_no_samples(counted):
    model = nn.Sequential(nn.Embedding(50, WIDTH), layer())
    assert counted(lambda _: model(ids(40)).sum().backward(), model) == (40, None, None, 1)


def test_images(counted):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(4 * 36, 2))
    assert counted(lambda _: model(torch.rand(5, 3, 8, 8)).sum().backward(), model) == (None, 5, 5, 1)


def test_text_that_guides_a_model_of_images_gives_no_tokens(counted):
    text = Text().requires_grad_(False)
    keys, images = nn.Linear(50, 4), nn.Sequential(*(nn.Conv2d(4, 4, 1) for _ in range(4)))

    def step(_):
        guide = keys(text(ids(2, 7))).mean(1)[..., None, None]
        images(torch.rand(2, 4, 8, 8) + guide).sum().backward()

    assert counted(step, keys, images) == (None, 2, 2, 1)


@pytest.mark.parametrize("shape", [(9,), (9, 1), (9, 4)])
def test_the_features_of_a_recommender_are_no_tokens(counted, shape):
    tables = nn.ModuleList(nn.Embedding(50, 4) for _ in range(3))
    top = nn.LazyLinear(1)

    def step(_):
        top(torch.cat([table(ids(*shape)).flatten(1) for table in tables], 1)).sum().backward()

    step(0)
    assert counted(step, tables, top) == (None, 9, 9, 1)


def test_like_layers_are_one_pass_in_training_and_unknown_in_inference(counted):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
    assert counted(lambda _: model(torch.rand(5, 8)).sum().backward(), model) == (None, 5, 5, 1)
    assert counted(torch.no_grad()(lambda _: model(torch.rand(5, 8)))) == (None, None, None, 1)


def test_inference_counts_every_call(counted):
    model = Text()
    assert counted(torch.no_grad()(lambda _: [model(ids(3, 5)), model(ids(3, 7))])) == (36, 6, 3, 1)


def test_a_gan_is_unknown(counted):
    maker, judge = nn.Linear(4, 8), nn.Linear(8, 1)

    def step(_):
        judge(torch.rand(5, 8)).sum().backward()
        judge(maker(torch.rand(5, 4))).sum().backward()
        judge(torch.rand(5, 8)).sum().backward()

    assert counted(step, maker, judge)[:3] == (None, None, None)
