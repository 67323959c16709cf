"""What "agrees with eager" means, for the tests and the benchmark."""

import torch

ULPS = 4


def rms(x):
    return x.square().mean().sqrt().item() if x.numel() else 0.0


def errors(got, eager, exact, narrowest=None):
    """gcd's error against a float64 run, and the most that it may be."""
    finite = eager.isfinite() & exact.isfinite()
    got64, eager64, exact64 = (x.detach().double()[finite] for x in (got, eager, exact))
    info = torch.finfo(narrowest or eager.dtype)
    allowed = 2 * rms(eager64 - exact64) + ULPS * info.eps * max(rms(exact64), info.tiny)
    return rms(got64 - exact64), allowed


def assert_values_agree(got, eager, exact, narrowest=None):
    assert (got.dtype, got.shape, got.device) == (eager.dtype, eager.shape, eager.device)
    if not eager.is_floating_point():
        torch.testing.assert_close(got, eager, equal_nan=True)
        return
    special = ~eager.isfinite() | ~got.isfinite()
    torch.testing.assert_close(got[special], eager[special], rtol=0, atol=0, equal_nan=True)
    error, allowed = errors(got, eager, exact, narrowest)
    assert error <= allowed, f"error {error:.3g} against float64, and {allowed:.3g} is allowed"


def perturb(module, seed=0):
    """Default initialisation zeroes biases and whole branches, which would hide their loss."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            if not tensor.is_floating_point():
                continue
            # A few thousand draws, repeated, are as good as a billion and far quicker.
            draws = torch.randn(8191, generator=generator).to(tensor.device)
            noise = draws.repeat(tensor.numel() // len(draws) + 1)[: tensor.numel()]
            scale = 0.1 if tensor.dim() < 2 else 0.1 * (rms(tensor.float()) or 0.1)
            noise = (noise.abs() if name.endswith("var") else noise).view(tensor.shape)
            tensor.add_((scale * noise).to(tensor.dtype))
    return module


def assert_informative(reference):
    assert reference.isfinite().all() and reference.abs().max() > 0
