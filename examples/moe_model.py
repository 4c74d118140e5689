"""A mixture-of-experts model, frozen but for LoRA adapters, with checkpointed layers."""

import torch
import torch.nn.functional as F
from gpt import MLP, Block
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

EXPERTS_PER_TOKEN = 2
LORA_RANK = 16


class AdaptedLinear(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.lora = nn.Sequential(
            nn.Linear(base.in_features, LORA_RANK, bias=False), nn.Linear(LORA_RANK, base.out_features, bias=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.lora(x)


class Experts(nn.Module):
    """Takes rows sorted by expert, and where each expert's rows end."""

    def __init__(self, experts: int, width: int, *, grouped: bool) -> None:
        super().__init__()
        self.grouped = grouped
        self.up = nn.Parameter(torch.randn(experts, width, width) * width**-0.5)
        self.down = nn.Parameter(torch.randn(experts, width, width) * width**-0.5)

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        if self.grouped:
            return F.grouped_mm(F.gelu(F.grouped_mm(rows, self.up, offs=ends)), self.down, offs=ends)
        shares = rows.split(ends.diff(prepend=ends.new_zeros(1)).tolist())
        return torch.cat([F.gelu(share @ self.up[index]) @ self.down[index] for index, share in enumerate(shares)])


class MoE(nn.Module):
    def __init__(self, experts: int, width: int, *, grouped: bool) -> None:
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = Experts(experts, width, grouped=grouped)
        self.shared_expert = MLP(width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(-1).topk(EXPERTS_PER_TOKEN)
        sorted_choices, order = choices.flatten().sort(stable=True)
        experts = torch.arange(self.router.out_features, device=x.device)
        ends = torch.searchsorted(sorted_choices, experts, right=True, out_int32=True)
        rows = self.experts(tokens[order // EXPERTS_PER_TOKEN], ends)
        routed = rows[order.argsort()].unflatten(0, (-1, EXPERTS_PER_TOKEN)) * weights[..., None]
        return routed.sum(1).view_as(x) + self.shared_expert(x)


class MoEModel(nn.Module):
    """Returns hidden states, so that the loss can apply `lm_head` chunk by chunk."""

    def __init__(self, *, layers: int, width: int, experts: int, vocabulary: int, grouped: bool) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Block(width, MoE(experts, width, grouped=grouped)) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        self.requires_grad_(False)
        for layer in self.layers:
            layer.attn.qkv = AdaptedLinear(layer.attn.qkv)

    def forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, mask, use_reentrant=False)
        return self.norm(x)
