"""Models of libraries with random weights, as a newcomer would build them, each with its batch and its loss."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Actions = Collection[str]
LENGTH, SIDE, CLASSES, WORDS = 512, 224, 1000, 30_000
_SIZES = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 8, "num_attention_heads": 12}


def _classified(model: nn.Module, *batch: Tensor) -> Tensor:
    return F.cross_entropy(model(*batch[:-1]), batch[-1])


def _own_loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return model(inputs, labels=labels).loss


@dataclass(frozen=True)
class Job:
    model: Callable[[Actions], nn.Module]
    batch: Callable[[int], list[Tensor]]
    batch_size: int
    loss: Callable[..., Tensor] = _classified
    allows: tuple[str, ...] = ()  # the actions that apply to it, beside those that do to any


def _transformer(name: str, head: str, actions: Actions, **sizes: Any) -> nn.Module:
    import transformers

    config = getattr(transformers, f"{name}Config")(
        **sizes, use_cache=False, attn_implementation="sdpa" if "sdpa" in actions else "eager"
    )
    if "pad_dimensions" in actions:
        config.vocab_size = -(-config.vocab_size // 64) * 64
    model = getattr(transformers, name + head)(config)
    if "checkpointing" in actions:
        model.gradient_checkpointing_enable()
    return model


def _texts(size: int) -> list[Tensor]:
    return [torch.randint(3, WORDS, (size, LENGTH)) for _ in range(2)]


def _text_job(name: str, head: str, batch_size: int, **sizes: Any) -> Job:
    allows = (
        "sdpa",
        "checkpointing",
        "micro_batch_factor=0.5",
        *(() if sizes.get("vocab_size", 1) % 8 == 0 else ("pad_dimensions",)),
    )
    return Job(partial(_transformer, name, head, **sizes), _texts, batch_size, _own_loss, allows)


def _timm(name: str, actions: Actions) -> nn.Module:
    import timm

    model = timm.create_model(name)
    if "checkpointing" in actions:
        model.set_grad_checkpointing()
    return model


def _photos(size: int) -> list[Tensor]:
    return [torch.randn(size, 3, SIDE, SIDE), torch.randint(CLASSES, (size,))]


def _image_job(name: str, batch_size: int, *allows: str) -> Job:
    return Job(partial(_timm, name), _photos, batch_size, allows=(*allows, "micro_batch_factor=0.5"))


class UNet(nn.Module):
    WIDTHS, CLASSES = (32, 64, 128, 256), 8

    def __init__(self, _actions: Actions) -> None:
        super().__init__()
        widths = self.WIDTHS
        self.down = nn.ModuleList(map(self._block, (3, *widths[:-1]), widths))
        self.up = nn.ModuleList(self._block(3 * width, width) for width in reversed(widths[:-1]))
        self.head = nn.Conv2d(widths[0], self.CLASSES, 1)

    @staticmethod
    def _block(inputs: int, outputs: int) -> nn.Module:
        halves = ((nn.Conv2d(n, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()) for n in (inputs, outputs))
        return nn.Sequential(*(layer for half in halves for layer in half))

    def forward(self, x: Tensor) -> Tensor:
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


def _scenes(size: int) -> list[Tensor]:
    return [torch.randn(size, 3, SIDE, SIDE), torch.randint(UNet.CLASSES, (size, SIDE, SIDE))]


class GraphAttention(nn.Module):
    WIDTH, HEADS, DEGREE = 128, 4, 10

    def __init__(self, _actions: Actions) -> None:
        from torch_geometric.nn import GATConv

        super().__init__()
        layer = partial(GATConv, self.WIDTH, self.WIDTH // self.HEADS, self.HEADS, add_self_loops=False)
        self.layers = nn.ModuleList(layer() for _ in range(3))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        for layer in self.layers:
            x = F.elu(layer(x, edges))
        return x


def _graph(nodes: int) -> list[Tensor]:
    width, edges = GraphAttention.WIDTH, GraphAttention.DEGREE * nodes
    return [torch.randn(nodes, width), torch.randint(nodes, (2, edges)), torch.randint(width, (nodes,))]


class Recommender(nn.Module):
    TABLES, ROWS, WIDTH = 16, 50_000, 64

    def __init__(self, _actions: Actions) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(self.ROWS, self.WIDTH) for _ in range(self.TABLES))
        widths = (self.TABLES * (self.WIDTH + self.TABLES), 2048, 2048, 1024, 512)
        layers = ((nn.Linear(a, b), nn.ReLU(), nn.Dropout(0.1)) for a, b in itertools.pairwise(widths))
        self.top = nn.Sequential(*(part for layer in layers for part in layer), nn.Linear(widths[-1], 8))

    def forward(self, ids: Tensor) -> Tensor:
        vectors = torch.stack([table(ids[:, place]) for place, table in enumerate(self.tables)], 1)
        return self.top(torch.cat([vectors.flatten(1), (vectors @ vectors.mT).flatten(1)], 1))


def _clicks(size: int) -> list[Tensor]:
    return [torch.randint(Recommender.ROWS, (size, Recommender.TABLES)), torch.randint(8, (size,))]


class Recurrent(nn.Module):
    WIDTH, LENGTH = 768, 96

    def __init__(self, _actions: Actions) -> None:
        super().__init__()
        self.table, self.head = nn.Embedding(WORDS, self.WIDTH), nn.Linear(self.WIDTH, WORDS)
        self.layers = nn.GRU(self.WIDTH, self.WIDTH, 2, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.table(tokens))[0]).flatten(0, 1)


def _sentences(size: int) -> list[Tensor]:
    return [torch.randint(WORDS, (size, Recurrent.LENGTH)), torch.randint(WORDS, (size * Recurrent.LENGTH,))]


def _speech(size: int) -> list[Tensor]:
    return [torch.randn(size, 80_000), torch.randint(2, (size,))]


_BART = {"d_model": 768, "encoder_layers": 4, "decoder_layers": 4, "encoder_ffn_dim": 3072, "decoder_ffn_dim": 3072}
_BART |= {"encoder_attention_heads": 12, "decoder_attention_heads": 12}
_WAV2VEC = partial(
    _transformer, "Wav2Vec2", "ForSequenceClassification", **_SIZES, layerdrop=0.0, apply_spec_augment=False
)
_MARIAN = _BART | {"vocab_size": 58_104, "decoder_vocab_size": 58_104}
JOBS = {
    # Those that the constants are fitted to.
    "qwen": _text_job("Qwen2", "ForCausalLM", 6, **_SIZES, num_key_value_heads=4, vocab_size=32_000),
    "roberta": _text_job("Roberta", "ForMaskedLM", 6, **_SIZES, max_position_embeddings=LENGTH + 2),
    "bart": _text_job("Bart", "ForConditionalGeneration", 4, **_BART),
    "wav2vec": Job(_WAV2VEC, _speech, 8, _own_loss, ("sdpa",)),
    "swin": _image_job("swin_tiny_patch4_window7_224", 48, "checkpointing"),
    "convnext": _image_job("convnext_tiny", 48, "channels_last", "checkpointing"),
    "regnet": _image_job("regnety_008", 96, "channels_last"),
    "mobilenet": _image_job("mobilenetv2_100", 96, "channels_last"),
    "vgg": _image_job("vgg11_bn", 64, "channels_last"),
    "unet": Job(UNet, _scenes, 16, allows=("channels_last",)),
    "gat": Job(GraphAttention, _graph, 100_000),
    "recommender": Job(Recommender, _clicks, 32_768),
    # Those that are held out.
    "gemma": _text_job("Gemma", "ForCausalLM", 4, **_SIZES, num_key_value_heads=4, head_dim=64, vocab_size=64_000),
    "phi": _text_job("Phi", "ForCausalLM", 6, **_SIZES, vocab_size=51_200),
    "electra": _text_job("Electra", "ForMaskedLM", 8, **_SIZES),
    "marian": _text_job("Marian", "MTModel", 4, **_MARIAN),
    "pvt": _image_job("pvt_v2_b1", 48, "checkpointing"),
    "resnext": _image_job("seresnext26d_32x4d", 48, "channels_last"),
    "mnasnet": _image_job("mnasnet_100", 96, "channels_last"),
    "poolformer": _image_job("poolformer_s12", 64, "channels_last"),
    "mistral": _text_job("Mistral", "ForCausalLM", 6, **_SIZES, num_key_value_heads=4, vocab_size=32_000),
    "stablelm": _text_job("StableLm", "ForCausalLM", 6, **_SIZES, num_key_value_heads=12, vocab_size=50_304),
    "deit": _image_job("deit3_small_patch16_224", 64),
    "darknet": _image_job("darknet21", 64, "channels_last"),
    "repvgg": _image_job("repvgg_a0", 96, "channels_last"),
    "gru": Job(Recurrent, _sentences, 64),
    # Those whose plans the manual follows, which are held out too.
    "neox": _text_job("GPTNeoX", "ForCausalLM", 8, **_SIZES, vocab_size=50_277),
    "mixer": _image_job("mixer_s16_224", 128),
    "xception": _image_job("legacy_xception", 48, "channels_last"),
}
