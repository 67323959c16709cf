"""The current suite: what people run today. Each function builds a workload on the default device,
at its full size or, to try the benchmark without a GPU, a small one.

Importing diffusers, peft or torchao starts CUDA, so each is imported by the workload that needs it.
"""

import dataclasses
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from quantized import Int4Linear, Int8Linear, quantize
from support import oracle
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint
from transformers import BertForMaskedLM, LlamaForCausalLM, Qwen2ForCausalLM
from workload import Decoding, Inference, Training

BF16 = torch.bfloat16


def tokens(*shape):
    return torch.randint(5, 1000, shape)


def pretrained_like(kind, **settings):
    return oracle.perturb(kind(kind.config_class(**settings, use_cache=False)))


def _decoder(kind, small, layers, **settings):
    sizes = (2, 64, 128, 4, 2, 1024) if small else (layers, 2048, 8192, 32, 8, 128256)
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads"
    names += " num_key_value_heads vocab_size"
    return pretrained_like(kind, **dict(zip(names.split(), sizes, strict=True)) | settings).to(BF16)


def decode(small, batch=1, kind=LlamaForCausalLM, linear=None, **settings):
    model = _decoder(kind, small, 16, **{} if small else settings).eval()
    model = quantize(model, linear) if linear else model
    return Decoding(model, tokens(batch, 8 if small else 512), 32 if small else 2048)


QWEN2_1_5B = dict(
    num_hidden_layers=28,
    hidden_size=1536,
    intermediate_size=8960,
    num_attention_heads=12,
    num_key_value_heads=2,
    vocab_size=151936,
    tie_word_embeddings=True,
)


class _LossOnly(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(input_ids=ids, labels=ids).loss


def _pretraining(model, small, **how):
    batch = {"ids": tokens(2, 16) if small else tokens(4, 2048)}
    return Training(
        _LossOnly(model).train(), [batch], narrowest=BF16, autocast=False, parts=4, **how
    )


def llama_train(small):
    return _pretraining(_decoder(LlamaForCausalLM, small, 8), small)


def lora_train(small):
    import peft

    model = _decoder(LlamaForCausalLM, small, 8)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return _pretraining(peft.get_peft_model(model, adapters).to(BF16), small)


def float8_train(small):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def emulate_products(model):
        for module in model.modules():
            if products := getattr(module, "linear_mm_config", None):
                module.linear_mm_config = type(products)(
                    *(p._replace(emulate=True) for p in products)
                )
        return model

    model = convert_to_float8_training(
        _decoder(LlamaForCausalLM, small, 8),
        module_filter_fn=lambda _, name: name != "lm_head",
        config=Float8LinearConfig(emulate=small),
    )
    return _pretraining(model, small, widen=emulate_products)


def moe_train(small):
    def loop_over_experts(loss):
        loss.model.set_experts_implementation("eager")
        return loss

    experts, chosen, width, vocabulary = (4, 2, 32, 1024) if small else (64, 8, 768, 32000)
    model = _decoder(
        transformers.Qwen3MoeForCausalLM,
        small,
        4,
        vocab_size=vocabulary,
        num_experts=experts,
        num_experts_per_tok=chosen,
        moe_intermediate_size=width,
        experts_implementation="grouped_mm",
    )
    return _pretraining(model, small, slack=2, widen=loop_over_experts)


def _cap(score, *_):
    return 30 * torch.tanh(score / 30)


class _DocumentAttention(torch.nn.Module):
    """Causal within each document, with capped scores."""

    def __init__(self, heads, length, width, document_length):
        super().__init__()
        self.qkv = torch.nn.ParameterList(torch.randn(2, heads, length, width) for _ in range(3))
        document = torch.arange(length) // document_length
        self.sees = lambda b, h, q, k: (q >= k) & (document[q] == document[k])
        self.mask = create_block_mask(self.sees, None, None, length, length, document.device)

    def forward(self):
        out = flex_attention(*self.qkv, score_mod=_cap, block_mask=self.mask)
        return out.float().square().mean()


class _HeadByHead(torch.nn.Module):
    """The same, with the scores of one head in memory at a time."""

    def __init__(self, attention):
        super().__init__()
        self.qkv, self.sees = attention.qkv, attention.sees

    def head(self, q, k, v):
        places = torch.arange(len(q), device=q.device)
        scores = _cap(q @ k.T / q.shape[1] ** 0.5)
        scores = scores.where(self.sees(0, 0, places[:, None], places), -torch.inf)
        return (scores.softmax(1) @ v).square().mean()

    def forward(self):
        heads = zip(*(x.flatten(0, 1) for x in self.qkv), strict=True)
        return torch.stack([checkpoint(self.head, *h, use_reentrant=False) for h in heads]).mean()


def flex_train(small):
    model = _DocumentAttention(*(2, 256, 16, 64) if small else (16, 8192, 128, 1024))
    return Training(model.to(BF16), [{}], narrowest=BF16, autocast=False, widen=_HeadByHead)


def _denoising(model, inputs):
    inputs = {name: x.to(BF16) if x.is_floating_point() else x for name, x in inputs.items()}
    return Inference(oracle.perturb(model).to(BF16).eval(), [inputs], lambda out: out.sample)


def unet_infer(small):
    import diffusers

    sizes = dict(block_out_channels=(32,) * 4, layers_per_block=1) if small else {}
    model = diffusers.UNet2DConditionModel(cross_attention_dim=768, **sizes)
    batch, side = (1, 16) if small else (8, 64)
    inputs = {
        "sample": torch.randn(batch, 4, side, side),
        "timestep": torch.tensor(500),
        "encoder_hidden_states": torch.randn(batch, 77, 768),
    }
    return _denoising(model.to(memory_format=torch.channels_last), inputs)


def dit_infer(small):
    import diffusers

    double, single, heads, patches, words = (1, 1, 1, 16, 8) if small else (4, 8, 24, 4096, 512)
    model = diffusers.FluxTransformer2DModel(
        num_layers=double, num_single_layers=single, num_attention_heads=heads
    )
    inputs = {
        "hidden_states": torch.randn(1, patches, 64),
        "encoder_hidden_states": torch.randn(1, words, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.rand(1),
        "img_ids": torch.randint(64, (patches, 3)).float(),
        "txt_ids": torch.zeros(words, 3),
    }
    return _denoising(model, inputs)


def gat_train(small):
    from torch_geometric.nn.models import GAT

    nodes = 50 if small else 170_000
    model = oracle.perturb(GAT(128, 256, 3, 40, heads=4, add_self_loops=False))
    graph = {"x": torch.randn(nodes, 128), "edge_index": torch.randint(nodes, (2, 7 * nodes))}
    loss = partial(F.cross_entropy, target=torch.randint(40, (nodes,)))
    return Training(model, [graph], loss, narrowest=BF16, autocast=False)


def language_training(build, batches, **how):
    """`build` makes the model for a rate of dropout."""

    def workload(rate):
        with batches[0]["input_ids"].device:
            model = build(rate).train()
        return Training(model, batches, lambda out: out.loss, narrowest=BF16, **how)

    return dataclasses.replace(workload(0.1), without_dropout=partial(workload, 0.0))


def _bert(small, rate):
    sizes = dict(num_hidden_layers=1, hidden_size=48, intermediate_size=64, vocab_size=1024)
    rates = dict(hidden_dropout_prob=rate, attention_probs_dropout_prob=rate)
    return pretrained_like(BertForMaskedLM, **rates, **sizes if small else {})


def bert_padded(small):
    rows, length = (2, 16) if small else (32, 512)
    ids, filled = tokens(rows, length), torch.randint(length // 2, length + 1, (rows, 1))
    mask = (torch.arange(length) < filled).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}
    return language_training(partial(_bert, small), [batch], parts=4)


def bert_lengths(small):
    rows, lengths = (2, (9, 12)) if small else (32, (203, 384, 317, 450, 129))
    batches = [{"input_ids": (ids := tokens(rows, n)), "labels": ids.clone()} for n in lengths]
    return language_training(partial(_bert, small), batches, parts=4, dynamic=True)


def on_device(builders):
    def build(builder, device, small):
        torch.manual_seed(0)
        with torch.device(device):
            return builder(small)

    return {name: partial(build, builder) for name, builder in builders.items()}


WORKLOADS = on_device(
    {
        "decode-b1": decode,
        "decode-b16": partial(decode, batch=16),
        "decode-int8": partial(decode, linear=Int8Linear),
        "llama-train": llama_train,
        "lora-train": lora_train,
        "float8-train": float8_train,
        "moe-train": moe_train,
        "flex-train": flex_train,
        "unet-infer": unet_infer,
        "dit-infer": dit_infer,
        "gat-train": gat_train,
        "bert-padded": bert_padded,
        "bert-lengths": bert_lengths,
    }
)
DECODERS = on_device(
    {
        "decode-qwen2": partial(decode, kind=Qwen2ForCausalLM, **QWEN2_1_5B),
        "decode-int4": partial(decode, linear=Int4Linear),
    }
)
