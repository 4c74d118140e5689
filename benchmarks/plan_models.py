"""The models and data of plan_record.py. No constant in `analyze` is fitted to them."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

Fixes = frozenset[str]
Example = tuple[Tensor, Tensor]

IGNORED = -100
EPOCH = 10**6  # examples: more than any run takes


@dataclass(frozen=True)
class Job:
    model: Callable[[Fixes], nn.Module]
    dataset: Callable[[], Dataset[Example]]
    loss_and_logits: Callable[[nn.Module, Tensor, Tensor], tuple[Tensor, Tensor]]
    batch_size: int
    # The findings that can apply to this job, beside those that can to any.
    own_codes: tuple[str, ...]


def _outputs(count: int, fixes: Fixes) -> int:
    return -(-count // 64) * 64 if "misaligned_gemm" in fixes else count


class MaskedTexts(Dataset[Example]):
    """Packed texts, which need no attention mask, with 15% of their tokens hidden."""

    VOCABULARY, LENGTH = 50265, 512
    FIRST_WORD, MASK = 4, VOCABULARY - 1

    def __len__(self) -> int:
        return EPOCH

    def __getitem__(self, index: int) -> Example:
        tokens = torch.randint(self.FIRST_WORD, self.MASK, (self.LENGTH,))
        hidden = torch.rand(self.LENGTH) < 0.15
        return tokens.masked_fill(hidden, self.MASK), tokens.masked_fill(~hidden, IGNORED)


def roberta(fixes: Fixes) -> nn.Module:
    """RoBERTa-base: 125 million parameters."""
    from transformers import RobertaConfig, RobertaForMaskedLM

    config = RobertaConfig(
        vocab_size=_outputs(MaskedTexts.VOCABULARY, fixes),
        max_position_embeddings=MaskedTexts.LENGTH + 2,
        type_vocab_size=1,
        use_cache=False,
        attn_implementation="sdpa" if "unfused_attention" in fixes else "eager",
    )
    model = RobertaForMaskedLM(config)
    if "recompute" not in fixes:
        model.gradient_checkpointing_enable()
    return model


def masked_lm_loss(model: nn.Module, tokens: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    output = model(input_ids=tokens, labels=labels)
    return output.loss, output.logits


class Photos(Dataset[Example]):
    """JPEGs that are decoded and augmented on the CPU. They are held in memory, so that no disk takes part."""

    CLASSES, SIDE = 101, 224
    DISTINCT = 16

    def __init__(self) -> None:
        from torchvision import transforms

        self.files = [self._jpeg() for _ in range(self.DISTINCT)]
        self.augment = transforms.Compose(
            [
                transforms.RandomResizedCrop(self.SIDE),
                transforms.RandomHorizontalFlip(),
                transforms.TrivialAugmentWide(),
                transforms.ToTensor(),
                transforms.Normalize(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
            ]
        )

    @staticmethod
    def _jpeg() -> bytes:
        from torchvision.transforms.functional import to_pil_image

        file = io.BytesIO()
        to_pil_image(torch.rand(3, 48, 64)).resize((500, 375)).save(file, "JPEG")
        return file.getvalue()

    def __len__(self) -> int:
        return EPOCH

    def __getitem__(self, index: int) -> Example:
        from PIL import Image

        image = Image.open(io.BytesIO(self.files[index % self.DISTINCT])).convert("RGB")
        return self.augment(image), torch.tensor(index % self.CLASSES)


def convnext(fixes: Fixes) -> nn.Module:
    """ConvNeXt-Tiny: 28 million parameters."""
    import timm

    return timm.create_model("convnext_tiny", num_classes=_outputs(Photos.CLASSES, fixes))


def classifier_loss(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(images)
    return F.cross_entropy(logits, labels, label_smoothing=0.1), logits


JOBS = {
    "roberta": Job(roberta, MaskedTexts, masked_lm_loss, batch_size=16, own_codes=("unfused_attention", "recompute")),
    "convnext": Job(convnext, Photos, classifier_loss, batch_size=64, own_codes=("allocator",)),
}
