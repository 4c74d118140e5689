"""Answer batches of requests with generate(), from a Llama with random weights. It needs transformers.

With --static the cache has a fixed size, so transformers compiles the decode and replays it as a CUDA graph.

    python examples/slow_server.py traces [--static]
"""

import argparse

import torch
from gpt import DEVICE, ON_GPU
from transformers import AutoModelForCausalLM, LlamaConfig

import capture

LAYERS, WIDTH, VOCABULARY, REQUESTS, PROMPT = (4, 4096, 32000, 4, 256) if ON_GPU else (2, 64, 256, 2, 16)
NEW_TOKENS = 8
BATCHES = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", help="the folder for the trace")
    parser.add_argument("--static", action="store_true")
    args = parser.parse_args()

    torch.manual_seed(0)
    config = LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 7 // 2,
        num_key_value_heads=8,
        vocab_size=VOCABULARY,
        pad_token_id=0,
    )
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if ON_GPU else torch.float32).eval()
    cache, label = ("static", "slow_server_fixed") if args.static else (None, "slow_server")
    with capture.Window(args.out, model=model, steps=1, label=label) as window:
        for prompts in torch.randint(3, VOCABULARY, (BATCHES, REQUESTS, PROMPT), device=DEVICE):
            model.generate(prompts, max_new_tokens=NEW_TOKENS, cache_implementation=cache)
            window.step()


if __name__ == "__main__":
    main()
