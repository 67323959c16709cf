"""Where this installation's programs and NVRTC are. It does not import PyTorch."""

import functools
import importlib.util
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


@functools.cache
def nvrtc_dir() -> str | None:
    """The directory of the NVRTC in NVIDIA's wheel, if that is installed."""
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels.submodule_search_locations or []) if wheels else []:
        for folder in (Path(root, "cu13/lib"), Path(root, "cuda_nvrtc/lib")):
            if any(folder.glob("libnvrtc.so.*")):
                return str(folder)
    return None


def _become(program: str) -> NoReturn:
    # The tools must find the NVRTC that the backend does, since it names the daemon's socket.
    if (nvrtc := nvrtc_dir()) and not os.environ.get("GCD_NVRTC_DIR"):
        os.environ["GCD_NVRTC_DIR"] = nvrtc
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / program, [program, *sys.argv[1:]])


gcdd = functools.partial(_become, "gcdd")
gcd_ctl = functools.partial(_become, "gcd-ctl")
gcd_run = functools.partial(_become, "gcd-run")
gcd_stat = functools.partial(_become, "gcd-stat")
