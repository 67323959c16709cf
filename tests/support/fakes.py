"""Builds the stand-ins for libraries that need a GPU."""

import subprocess

from support.programs import ROOT


def build(source, library, *flags):
    library.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run([*command, ROOT / "tests" / source, *flags, "-o", library], check=True)
    return library
