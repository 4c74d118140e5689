"""A long job under the Hugging Face Trainer that knows nothing of capture. The model is a tiny Llama, untrained.

capture --exit examples/trainer.py
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

VOCABULARY, LENGTH, ROWS = 256, 32, 512


def main() -> None:
    config = LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(VOCABULARY, (ROWS, LENGTH))]
    arguments = TrainingArguments(
        output_dir="checkpoints",
        max_steps=100_000,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
    )
    Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows).train()


if __name__ == "__main__":
    main()
