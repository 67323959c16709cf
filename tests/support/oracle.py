"""What "agrees with eager" means, for the tests and the benchmark."""

import torch

ULPS = 4
TIMES_EAGERS_RMS = 2
TIMES_EAGERS_WORST = 4
COARSEST_UNIT = torch.finfo(torch.bfloat16).eps


def rms(x):
    return x.square().mean().sqrt().item() if x.numel() else 0.0


def _finite_parts(got, eager, exact):
    finite = eager.isfinite() & exact.isfinite()
    return (x.detach().double()[finite] for x in (got, eager, exact))


def _unit_and_scale(dtype, exact):
    info = torch.finfo(dtype)
    return min(info.eps, COARSEST_UNIT), max(rms(exact), info.tiny)


def errors(got, eager, exact, narrowest=None):
    """gcd's root-mean-square error against a float64 run, and the most that it may be."""
    dtype = narrowest or eager.dtype
    got, eager, exact = _finite_parts(got, eager, exact)
    unit, scale = _unit_and_scale(dtype, exact)
    return rms(got - exact), TIMES_EAGERS_RMS * rms(eager - exact) + ULPS * unit * scale


def worst_element(got, eager, exact, narrowest=None):
    """The error of the element that comes nearest to its limit, and that limit. A small element may
    be what is left of a sum of ordinary ones, so its last place is at least theirs."""
    dtype = narrowest or eager.dtype
    got, eager, exact = _finite_parts(got, eager, exact)
    if not got.numel():
        return 0.0, 0.0
    unit, scale = _unit_and_scale(dtype, exact)
    error = (got - exact).abs()
    allowed = TIMES_EAGERS_WORST * (eager - exact).abs().max()
    allowed = allowed + ULPS * unit * exact.abs().clamp_min(scale)
    worst = (error / allowed).argmax()
    return error[worst].item(), allowed[worst].item()


def share_of_limit(got, eager, exact, narrowest=None):
    """At most 1 if both bounds hold."""
    pairs = (bound(got, eager, exact, narrowest) for bound in (errors, worst_element))
    return max(error / allowed if error else 0.0 for error, allowed in pairs)


def assert_values_agree(got, eager, exact, narrowest=None):
    assert (got.dtype, got.shape, got.device) == (eager.dtype, eager.shape, eager.device)
    if not eager.is_floating_point():
        torch.testing.assert_close(got, eager, equal_nan=True)
        return
    special = ~eager.isfinite() | ~got.isfinite()
    torch.testing.assert_close(got[special], eager[special], rtol=0, atol=0, equal_nan=True)
    for what, bound in (("the error", errors), ("one element's error", worst_element)):
        error, allowed = bound(got, eager, exact, narrowest)
        assert error <= allowed, f"{what} against float64 is {error:.3g}, over {allowed:.3g}"


def strides_of(x):
    return [
        stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()
    ]


def perturb(module, seed=0):
    """Default initialisation zeroes biases and whole branches, which would hide their loss."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
            if not tensor.is_floating_point():
                continue
            # A few thousand draws, repeated, are as good as a billion and far quicker.
            draws = torch.randn(8191, generator=generator, device="cpu").to(tensor.device)
            noise = draws.repeat(tensor.numel() // len(draws) + 1)[: tensor.numel()]
            scale = 0.1 if tensor.dim() < 2 else 0.1 * (rms(tensor.float()) or 0.1)
            noise = (noise.abs() if name.endswith("var") else noise).view(tensor.shape)
            tensor.add_((scale * noise).to(tensor.dtype))
    return module


def assert_informative(reference):
    assert reference.isfinite().all() and reference.abs().max() > 0
