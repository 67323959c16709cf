"""Writes build_info.h. The build's name is a hash of all that decides what the daemon produces."""

import hashlib
import sys
from pathlib import Path


def main() -> None:
    output, depfile, version, sanitizers, cuda = sys.argv[1:]
    root = Path(__file__).resolve().parent.parent
    sources = sorted(
        path
        for folder in ("proto", "common", "daemon", "kernels")
        for path in (root / folder).rglob("*")
        if path.suffix in (".c", ".h", ".cuh", ".proto")
    )
    digest = hashlib.sha256(f"{version} {'address' in sanitizers}".encode())
    for path in sources:
        digest.update(f"\0{path.relative_to(root)}\0".encode() + path.read_bytes())
    libraries = next((str(p) for p in Path(cuda).glob("lib*") if any(p.glob("libnvrtc*"))), "")
    Path(output).write_text(
        f'#define GCD_VERSION "{version}"\n'
        f'#define GCD_BUILD "{digest.hexdigest()[:12]}"\n'
        f'#define GCD_CUDA_LIB_DIR "{libraries if cuda else ""}"\n'
    )
    escaped = " ".join(str(path).replace(" ", "\\ ") for path in sources)
    Path(depfile).write_text(f"{output}: {escaped}\n")


main()
