"""Mid-sized models, whose kernels take less time than Python needs to launch them."""

from functools import partial

import timm
import torch
import torch.nn.functional as F
from current import BF16, language_training, on_device, pretrained_like, tokens
from support import oracle
from transformers import T5ForConditionalGeneration
from workload import Inference, Training


def t5_train(small):
    def build(rate):
        sizes = dict(d_model=32, d_kv=8, d_ff=64, num_layers=1, vocab_size=1024) if small else {}
        return pretrained_like(
            T5ForConditionalGeneration, dropout_rate=rate, decoder_start_token_id=0, **sizes
        )

    shape = (2, 8) if small else (8, 128)
    return language_training(build, [{"input_ids": tokens(*shape), "labels": tokens(*shape)}])


def _vision(name, batch):
    model = oracle.perturb(timm.create_model(name)).to(memory_format=torch.channels_last)
    return model, torch.randn(batch, 3, 224, 224).contiguous(memory_format=torch.channels_last)


def mobilenet_train(small):
    model, images = _vision("mobilenetv3_large_100", 2 if small else 32)
    loss = partial(F.cross_entropy, target=torch.randint(1000, images.shape[:1]))
    return Training(model.train(), [{"x": images}], loss, narrowest=BF16, slack=2)


def swin_infer(small):
    model, images = _vision("swin_tiny_patch4_window7_224", 1 if small else 8)
    return Inference(model.to(BF16).eval(), [{"x": images.to(BF16)}])


WORKLOADS = on_device(
    {"t5-train": t5_train, "mobilenet-train": mobilenet_train, "swin-infer": swin_infer}
)
