"""Exports a language model with its KV cache, for decode.c to generate text from. It needs no GPU.

    python export_decoder.py gpt2-export --target sm_90

The model's tokenizer must work on bytes, as those of GPT-2, Llama 3 and Qwen do.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch_gcd
import transformers


class Decoder(torch.nn.Module):
    """Takes the tokens that it has not seen yet, and gives the likeliest next one."""

    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model = model.eval()
        self.cache = transformers.StaticCache(model.config, max_cache_len=length)
        with torch.no_grad():  # the first call allocates the cache
            self(torch.zeros(1, 1, dtype=torch.int64, device=model.device))
            self.cache.reset()

    def forward(self, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits
        return {"next": logits.argmax(-1), "logits": logits}


def spell_tokens(tokenizer: Any) -> bytes:
    """Each token's bytes, and a zero. The tokenizer stands in a letter from U+0100 on for each byte
    that has no visible one in Latin-1."""
    hidden = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    shown = {256 + i: byte for i, byte in enumerate(hidden)}
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    spelled = (token.translate(shown).encode("latin-1", "replace") for token in tokens)
    return b"".join(token.replace(b"\0", b"") + b"\0" for token in spelled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("dir", type=Path)
    parser.add_argument("--target", action="append", required=True, help="sm_90, emu, ...")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--length", type=int, default=256, help="of the cache, in tokens")
    parser.add_argument("--prompt", default="The capital of France is")
    flags = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=flags.dtype)
    count = torch.export.Dim("count", min=1, max=flags.length - 1)
    torch_gcd.export(
        Decoder(model, flags.length),
        (torch.zeros(1, 2, dtype=torch.int64),),
        flags.dir,
        targets=flags.target,
        dynamic_shapes={"tokens": {1: count}},
    )
    (flags.dir / "vocabulary").write_bytes(spell_tokens(tokenizer))
    print("The prompt's tokens:", *tokenizer(flags.prompt)["input_ids"])


if __name__ == "__main__":
    main()
