"""Prints the directory whose include/ has CUDA's headers: the one given, or the first found."""

import importlib.util
import os
import sys
from pathlib import Path

HEADERS = ("cuda.h", "nvrtc.h", "cublasLt.h", "crt/host_defines.h")


def candidates() -> list[str]:
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels.submodule_search_locations or []) if wheels else []
    homes = [os.environ.get("CUDA_HOME", ""), "/usr/local/cuda"]
    return [home for home in homes if home] + [f"{root}/cu13" for root in roots] + ["/usr"]


def main() -> None:
    searched = [sys.argv[1]] if sys.argv[1] else candidates()
    for directory in searched:
        if all(Path(directory, "include", header).exists() for header in HEADERS):
            print(directory)
            return
    sys.exit(
        f"none of {', '.join(searched)} has all of {', '.join(HEADERS)} under include/. "
        "Install a CUDA toolkit, or run deploy/quickstart, which fetches NVIDIA's wheels."
    )


main()
