"""The benchmark's workloads, and small versions of them for the tests."""

import timm
import torch
import transformers


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(input_ids=tokens).logits


def _tokens(config, batch, length):
    return torch.randint(config.vocab_size, (batch, length))


def _images(batch, size):
    return torch.randn(batch, 3, size, size).contiguous(memory_format=torch.channels_last)


def llama(small):
    sizes = (2, 64, 128, 4, 2, 101) if small else (16, 2048, 8192, 32, 8, 32000)
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads"
    names += " num_key_value_heads vocab_size"
    config = transformers.LlamaConfig(
        **dict(zip(names.split(), sizes, strict=True)), use_cache=False
    )
    tokens = _tokens(config, 2, 24) if small else _tokens(config, 4, 1024)
    return Logits(transformers.LlamaForCausalLM(config)), tokens


def bert(small):
    sizes = dict(num_hidden_layers=2, hidden_size=64, num_attention_heads=4, intermediate_size=96)
    config = transformers.BertConfig(
        **(sizes | {"vocab_size": 202} if small else {}), use_cache=False
    )
    return Logits(transformers.BertForMaskedLM(config)), _tokens(config, 1, 16 if small else 128)


def vit(small):
    sizes = dict(img_size=48, embed_dim=64, depth=2, num_heads=4, num_classes=10) if small else {}
    model = timm.create_model("vit_base_patch16_224", **sizes)
    return model.to(memory_format=torch.channels_last), _images(2, 48) if small else _images(
        64, 224
    )


def resnet(small):
    sizes = dict(layers=(1, 2, 1, 1), channels=(8, 8, 16, 16), base_width=64, num_classes=10)
    model = timm.create_model("resnet50", **(sizes if small else {}))
    return model.to(memory_format=torch.channels_last), _images(2, 64) if small else _images(
        128, 224
    )


WORKLOADS = {
    "llama-infer": llama,
    "vit-infer": vit,
    "bert-infer-b1": bert,
    "resnet50-infer": resnet,
}


def build(name, device, dtype=torch.bfloat16, small=False):
    """A model with random weights, ready for inference, and its input."""
    torch.manual_seed(0)
    with torch.device(device):
        model, x = WORKLOADS[name](small)
    return model.to(dtype).eval(), x.to(dtype) if x.is_floating_point() else x
