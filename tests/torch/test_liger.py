"""Liger's kernels. Without a GPU, Triton's interpreter runs them."""

import copy

import pytest
import torch
from support.checks import DEVICE, Counting
from support.cudagraphs import WARNINGS_FAIL, graphed

liger = pytest.importorskip("liger_kernel.transformers")

import transformers  # noqa: E402
from support import triton_kernels  # noqa: E402
from transformers.models.llama import modeling_llama  # noqa: E402


@pytest.fixture
def llama(monkeypatch):
    """Makes a patched model. Liger also patches the module of transformers, which is put back."""
    triton_kernels.interpret(monkeypatch.setattr)
    if DEVICE.type == "cpu":  # the interpreter has no libdevice
        monkeypatch.setattr("liger_kernel.ops.rms_norm.rsqrt", triton_kernels.rsqrt)
    for name, value in vars(modeling_llama).items():
        monkeypatch.setitem(vars(modeling_llama), name, value)
    model_class = modeling_llama.LlamaForCausalLM
    monkeypatch.setattr(model_class, "forward", model_class.forward)

    def make(fused_loss):
        liger.apply_liger_kernel_to_llama(fused_linear_cross_entropy=fused_loss)
        config = transformers.LlamaConfig(
            vocab_size=96,
            hidden_size=64,
            intermediate_size=80,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            use_cache=False,
        )
        return model_class(config).to(DEVICE).train()

    return make


@WARNINGS_FAIL
@pytest.mark.parametrize("fused_loss", [False, True], ids=["plain loss", "fused loss"])
def test_a_patched_llama_trains_on_the_direct_route(llama, fused_loss, graphs):
    model, counts = llama(fused_loss), Counting()
    twin, compiled = copy.deepcopy(model), graphed(model, dynamic=None, route="direct")
    for length in (6, 6, 6, 5, 7, 7, 7):
        tokens, results = torch.randint(96, (2, length), device=DEVICE), []
        for callee, owner in (compiled, model), (twin, twin):
            loss = callee(input_ids=tokens, labels=tokens).loss
            results.append((loss, torch.autograd.grad(loss, list(owner.parameters()))))
        torch.testing.assert_close(*results)
    # In each layer, forward and backward have two norms, the rotation and the gate.
    assert sum(source.count("opaque gcd.triton(") for source, _ in graphs) >= 2 * 2 * 4
    assert counts["cudagraph_records"] and counts["via_aot"] == 0
