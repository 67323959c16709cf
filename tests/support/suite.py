"""The benchmark's workloads, and small versions of them for the tests."""

import math
from contextlib import contextmanager

import timm
import torch
import torch.nn.functional as F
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


def bert(small, **settings):
    sizes = dict(num_hidden_layers=2, hidden_size=64, num_attention_heads=4, intermediate_size=96)
    config = transformers.BertConfig(
        **(sizes | {"vocab_size": 202} if small else {}), **settings, use_cache=False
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


class LanguageLoss(torch.nn.Module):
    """It gives the logits too, as the model does to a user who compiles it whole."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        result = self.model(input_ids=tokens, labels=tokens)
        return result.loss, result.logits


class ClassLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images, labels):
        return (F.cross_entropy(self.model(images), labels),)


class Actor(torch.nn.Module):
    """Soft actor-critic's policy: a Gaussian squashed by tanh. The loss is its log-probability."""

    def __init__(self, width):
        super().__init__()
        linear, relu = torch.nn.Linear, torch.nn.ReLU
        self.net = torch.nn.Sequential(
            linear(64, width), relu(), linear(width, width), relu(), linear(width, 32)
        )

    def forward(self, states, noise):
        mean, log_std = self.net(states).chunk(2, -1)
        log_std = log_std.clamp(-5, 2)
        raw = mean + log_std.exp() * noise
        gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
        squashing = torch.log(1 - raw.tanh().square() + 1e-6)
        return ((gaussian - squashing).sum(-1).mean(),)


def bert_train(small, dropout):
    logits, _ = bert(small, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
    config = logits.model.config
    return LanguageLoss(logits.model), _tokens(config, 3, 16) if small else _tokens(config, 32, 512)


def gpt2_train(small, dropout):
    sizes = (
        dict(n_layer=2, n_embd=64, n_head=4, vocab_size=101, bos_token_id=0, eos_token_id=0)
        if small
        else {}
    )
    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    config = transformers.GPT2Config(**sizes, **rates, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = (
        "ForCausalLM"  # the default, which it would otherwise log, and so break the graph
    )
    return LanguageLoss(model), _tokens(config, 2, 24) if small else _tokens(config, 8, 1024)


def resnet_train(small, dropout):
    model, images = resnet(small)
    return ClassLoss(model), images, torch.randint(model.num_classes, images.shape[:1])


def actor_train(small, dropout):
    batch = 12 if small else 256
    return Actor(48 if small else 1024), torch.randn(batch, 64), torch.randn(batch, 16)


INFERENCE = {
    "llama-infer": llama,
    "vit-infer": vit,
    "bert-infer-b1": bert,
    "resnet50-infer": resnet,
}
TRAINING = {
    "bert-train": bert_train,
    "gpt2-train": gpt2_train,
    "resnet50-train": resnet_train,
    "actor-train": actor_train,
}
WORKLOADS = INFERENCE | TRAINING
LAUNCH_BOUND = ("bert-infer-b1", "actor-train")


def build(name, device, dtype=torch.bfloat16, small=False):
    """A model with random weights, ready for inference, and its input."""
    torch.manual_seed(0)
    with torch.device(device):
        model, x = INFERENCE[name](small)
    return model.to(dtype).eval(), x.to(dtype) if x.is_floating_point() else x


def build_trainer(name, device, small=False, dropout=True):
    """A float32 model whose first result is the loss, and its inputs."""
    torch.manual_seed(0)
    with torch.device(device):
        model, *inputs = TRAINING[name](small, 0.1 if dropout else 0.0)
    return model.train(), inputs


@contextmanager
def miniature(name, device):
    """The small model and its inputs, in the modes in which the benchmark runs it."""
    trains = name in TRAINING
    if trains:
        model, inputs = build_trainer(name, device, small=True)
    else:
        model, *inputs = build(name, device, small=True)
    with torch.set_grad_enabled(trains), torch.autocast(device.type, torch.bfloat16, trains):
        yield model, inputs
