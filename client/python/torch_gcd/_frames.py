"""What becomes of each frame that Dynamo is to compile for gcd."""

import os
from functools import partial
from typing import Any

import torch

from torch_gcd._collector import collector_paused
from torch_gcd._errors import warn_once
from torch_gcd._private.frames import Frame
from torch_gcd._progress import showing
from torch_gcd._run.wait import trace_and_wait

# A release joins once tests/torch/test_restore_changes.py has passed on it in full: one that reads
# something new without a guard would give stale frames, and no error.
RELEASES = ("2.11.0", "2.16.0")


def _restore_mode() -> str:
    mode = os.environ.get("GCD_RESTORE") or "0"
    if mode not in ("0", "1", "verify"):
        raise ValueError(f"gcd: GCD_RESTORE must be 0, 1 or verify, not {mode!r}")
    if mode != "0" and (release := torch.__version__.partition("+")[0]) not in RELEASES:
        known = " or ".join(RELEASES)
        warn_once(f"gcd: restoring no frames: GCD_RESTORE needs PyTorch {known}, not {release}")
        return "0"
    return mode


def compile_frame(frame: Frame) -> Any:
    code, frame.original = frame.code, partial(trace_and_wait, frame.original)
    subject = f"{code.co_name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
    # A trace makes millions of objects that live to its end, so collecting meanwhile is wasted.
    with collector_paused(), showing("tracing", subject):
        if (mode := _restore_mode()) == "0":
            return frame.trace()
        from torch_gcd._restore.main import restore_or_trace

        return restore_or_trace(frame, verifies=mode == "verify")
