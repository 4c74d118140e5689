"""LoRA on a small Llama with random weights, under the Hugging Face Trainer, in bf16. It needs a GPU.

capture benchmarks/memory_jobs/trainer_lora.py --batch 4 --cap-gib 16
"""

import argparse
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

VOCABULARY, LENGTH = 32_000, 512
GIB = 2**30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--cap-gib", type=float, help="the most that torch may reserve on the GPU")
    parser.add_argument("--steps", type=int, default=14)
    options = parser.parse_args()
    if options.cap_gib:
        torch.cuda.set_per_process_memory_fraction(options.cap_gib * GIB / torch.cuda.mem_get_info()[1])

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=20,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    )
    with torch.device("cuda"):
        base = LlamaForCausalLM(config).bfloat16()
    torch.cuda.empty_cache()  # of the weights in fp32, which a job that loads its model never has
    adapters = LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM")
    model = get_peft_model(base, adapters)
    tokens = torch.randint(VOCABULARY, (options.batch * options.steps, LENGTH))

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            per_device_train_batch_size=options.batch,
            max_steps=options.steps,
            bf16=True,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens]).train()
    print(f"max_memory_allocated {torch.cuda.max_memory_allocated()}")


if __name__ == "__main__":
    main()
