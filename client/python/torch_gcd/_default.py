"""Puts gcd in Inductor's place."""


def set_default() -> None:
    """From now on, gcd gets each torch.compile that would have used Inductor, whether by default or
    by name. GCD_DEFAULT=1 calls this when PyTorch is imported."""
    from torch_gcd._private.inductor import replace_inductor

    replace_inductor("gcd")
