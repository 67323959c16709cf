"""Every `import torch` calls this. It is outside torch_gcd, so as to load no more unless asked."""

import os


def obey_setting() -> None:
    setting = os.environ.get("GCD_DEFAULT") or "0"
    if setting not in ("0", "1"):
        raise ValueError(f"gcd: GCD_DEFAULT must be 0 or 1, not {setting!r}")
    if setting == "1":
        import torch_gcd

        torch_gcd.set_default()
