"""Generates text with transformers' `generate` and a static cache, with gcd and in eager.

It prints the tokens a second of each. In float32 their greedy tokens must be the same.
"""

import argparse
import os
import sys
import time
from typing import Any

import torch
import torch_gcd
import transformers

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# Width, layers and vocabulary. The larger has the sizes of Llama 3.2 1B.
RANDOM_MODELS = {"random-small": (256, 4, 4096), "random-1b": (2048, 16, 128256)}


def random_llama(width: int, layers: int, vocabulary: int) -> Any:
    config = transformers.AutoConfig.for_model(
        "llama",
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=width // 256,
        vocab_size=vocabulary,
    )
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config)


def generate(model: Any, prompt: torch.Tensor, count: int, **how: Any) -> tuple[list[int], float]:
    """The new tokens, and their rate in the second run. The first compiles."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=prompt.shape[1] + count)
    for _ in range(2):
        cache.reset()
        started = time.perf_counter()
        text = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            past_key_values=cache,
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
            pad_token_id=0,
            **how,
        )
        tokens = text[0, prompt.shape[1] :].tolist()
    return tokens, count / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="random-1b" if ON_GPU else "distilbert/distilgpt2",
        help=f"a name on the Hugging Face Hub, a folder, or {' or '.join(RANDOM_MODELS)}",
    )
    parser.add_argument("--prompt", default="The best way to make a program fast is to")
    parser.add_argument("--tokens", type=int, default=256 if ON_GPU else 8)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    options = parser.parse_args()
    if not ON_GPU:
        os.environ["GCD_TARGET"] = "emu"
    torch.manual_seed(0)
    tokenizer: Any = None
    if options.model in RANDOM_MODELS:
        model = random_llama(*RANDOM_MODELS[options.model])
        prompt = torch.tensor([list(options.prompt.encode())])
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        prompt = tokenizer(options.prompt, return_tensors="pt").input_ids
    model, prompt = model.to(DEVICE, getattr(torch, options.dtype)).eval(), prompt.to(DEVICE)
    expected, eager_rate = generate(model, prompt, options.tokens, disable_compile=True)

    # `generate` compiles the step that decodes a token, and runs the prompt in eager.
    config: Any = transformers.CompileConfig(backend="gcd", mode="default", fullgraph=True)
    config._compile_all_devices = not ON_GPU
    tokens, rate = generate(model, prompt, options.tokens, compile_config=config)

    print(options.prompt + tokenizer.decode(tokens) if tokenizer else tokens)
    stats = torch_gcd.stats()
    print(f"gcd: {rate:.1f} tokens a second; eager: {eager_rate:.1f}")
    print(
        ", ".join(f"{name} {stats[name]}" for name in ("direct", "fallbacks", "cudagraph_replays"))
    )
    print("the same tokens as eager's" if tokens == expected else "OTHER tokens than eager's")
    sys.exit(options.dtype == "float32" and tokens != expected)


if __name__ == "__main__":
    main()
