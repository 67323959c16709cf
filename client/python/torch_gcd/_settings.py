"""The settings that this side reads itself, and the log."""

import logging
import os

log = logging.getLogger("torch_gcd")
if os.environ.get("GCD_LOG", "").lower() in ("info", "debug"):
    log.setLevel(os.environ["GCD_LOG"].upper())
    log.addHandler(logging.StreamHandler())


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "") not in ("", "0")


def cache_use() -> str:
    return os.environ.get("GCD_CACHE") or "on"


def named_target() -> str:
    return os.environ.get("GCD_TARGET", "")
