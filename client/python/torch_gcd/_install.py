"""Where this installation's programs and NVRTC are. It does not import PyTorch."""

import functools
import importlib.util
import os
import runpy
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn


def _folders_of(package: str) -> list[str]:
    found = importlib.util.find_spec(package)
    return list(found.submodule_search_locations or []) if found else []


def _cuda_of_pytorch() -> str | None:
    """The major version that it was built for."""
    for folder in _folders_of("torch"):
        with suppress(OSError):
            version = runpy.run_path(f"{folder}/version.py").get("cuda")
            return version.partition(".")[0] if version else None
    return None


@functools.cache
def nvrtc_dir() -> str | None:
    """The directory of the NVRTC that PyTorch brought, which suits the driver if PyTorch does. Else
    that of the latest in NVIDIA's wheels or the environment's own libraries, as with conda."""
    wheels = [lib for root in _folders_of("nvidia") for lib in Path(root).glob("*/lib")]
    found: dict[str, Path] = {}
    for folder in (*wheels, Path(sys.prefix, "lib")):
        for library in folder.glob("libnvrtc.so.[0-9][0-9]"):
            found.setdefault(library.suffix[1:], folder)
    return str(found.get(_cuda_of_pytorch() or "") or found[max(found)]) if found else None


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
