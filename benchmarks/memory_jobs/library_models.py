"""Library models with random weights, trained for a few steps under a cap of GPU memory.

With --batch it is a job to record. With --find-largest it prints the largest batch that gets through its steps, and
with --peaks the peak after each change, both as JSON. The largest batch is found by bisection, to 1%.

    capture --start 3 --steps 2 benchmarks/memory_jobs/library_models.py qwen --batch 4
"""

import argparse
import gc
import json
from collections.abc import Callable

import timm
import torch
import transformers as hf
from torch import nn
from torch.utils.checkpoint import checkpoint

GIB, LENGTH, CLASSES, CHUNKS = 2**30, 512, 1000, 8
SIZES = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 8, "num_attention_heads": 12}
TEXT: dict[str, Callable[[], nn.Module]] = {
    "qwen": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**SIZES, num_key_value_heads=4, use_cache=False)),
    "neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**SIZES, use_cache=False)),
    "roberta": lambda: hf.RobertaForMaskedLM(hf.RobertaConfig(**SIZES, max_position_embeddings=LENGTH + 2)),
    "gemma": lambda: hf.GemmaForCausalLM(hf.GemmaConfig(**SIZES, num_key_value_heads=4, head_dim=64, use_cache=False)),
    "mistral": lambda: hf.MistralForCausalLM(hf.MistralConfig(**SIZES, num_key_value_heads=4, use_cache=False)),
    "phi": lambda: hf.PhiForCausalLM(hf.PhiConfig(**SIZES, use_cache=False)),
}
IMAGES = {
    "convnext": "convnext_tiny",
    "swin": "swin_tiny_patch4_window7_224",
    "regnet": "regnety_016",
    "deit": "deit_small_patch16_224",
    "mobilenet": "mobilenetv3_large_100",
    "densenet": "densenet121",
}


def chunked_loss(model: hf.PreTrainedModel, tokens: torch.Tensor) -> torch.Tensor:
    def of_chunk(states: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model.get_output_embeddings()(states).float(), labels)

    states = model.base_model(tokens).last_hidden_state.flatten(0, 1)
    chunks = zip(states.chunk(CHUNKS), tokens.flatten().chunk(CHUNKS), strict=True)
    return torch.stack([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]).mean()


def train(name: str, batch: int, steps: int, change: str | None = None) -> int:
    """Returns the peak of allocated bytes."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with torch.device("cuda"):
        model = TEXT[name]() if name in TEXT else timm.create_model(IMAGES[name])
    if change == "checkpointing":
        model.gradient_checkpointing_enable() if name in TEXT else model.set_grad_checkpointing()
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)
    for _ in range(steps):
        with torch.autocast("cuda", torch.bfloat16):
            if name in TEXT:
                tokens = torch.randint(3, 30_000, (batch, LENGTH), device="cuda")
                loss = chunked_loss(model, tokens) if change == "chunked_loss" else model(tokens, labels=tokens).loss
            else:
                labels = torch.randint(CLASSES, (batch,), device="cuda")
                loss = nn.functional.cross_entropy(model(torch.randn(batch, 3, 224, 224, device="cuda")), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated()


def largest_batch(name: str, steps: int, too_large: int) -> tuple[int, int]:
    """With its peak."""
    fitting, peak = 0, 0
    while too_large - fitting > max(1, fitting // 100):
        batch = (fitting + too_large) // 2
        try:
            fitting, peak = batch, train(name, batch, steps)
        except torch.cuda.OutOfMemoryError:
            too_large = batch
    return fitting, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*TEXT, *IMAGES])
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--cap-gib", type=float, default=16)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--find-largest", type=int, metavar="TOO_LARGE")
    parser.add_argument("--peaks", action="store_true")
    options = parser.parse_args()
    name, batch, steps = options.name, options.batch, options.steps
    torch.cuda.set_per_process_memory_fraction(options.cap_gib * GIB / torch.cuda.mem_get_info()[1])
    if options.peaks:
        peaks = {f"batch_factor={factor}": train(name, int(batch * factor), steps) for factor in (0.5, 2, 3)}
        changes = ("checkpointing", "chunked_loss") if name in TEXT else ("checkpointing",)
        print(json.dumps(peaks | {change: train(name, batch, steps, change) for change in changes}))
    if options.find_largest:
        print(json.dumps(dict(zip(("batch", "peak"), largest_batch(name, steps, options.find_largest), strict=True))))
    if not (options.peaks or options.find_largest):
        train(name, batch, steps)


if __name__ == "__main__":
    main()
