"""Decodes with a static cache, for which transformers compiles the step by itself."""

import torch
import transformers

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
config = transformers.LlamaConfig(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.2,
)
model = transformers.LlamaForCausalLM(config).to(device).eval()
if device == "cpu":  # there transformers compiles only if it is told to
    model.generation_config.compile_config = transformers.CompileConfig()
    model.generation_config.compile_config._compile_all_devices = True
generated = model.generate(
    torch.randint(128, (1, 5), device=device),
    cache_implementation="static",
    min_new_tokens=6,
    max_new_tokens=6,
    do_sample=False,
    return_dict_in_generate=True,
    output_logits=True,
)
result = generated.sequences, generated.logits
