"""Runs a graph that GCD_VERIFY has found wrong, and exits with 1 if it still differs from eager.
The folder holds a pickle, which can run any code: use only one that you trust."""

import argparse
import importlib
import pickle
import sys
from pathlib import Path

import torch

from torch_gcd._debug import reproducer


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_gcd.replay", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this first, for the custom ops that it defines",
    )
    given = parser.parse_args()
    try:
        for module in given.modules:
            importlib.import_module(module)
        case: reproducer.Case = torch.load(given.folder / reproducer.CASE, weights_only=False)
        probe = reproducer.probing(case.compiled.device)
        case.compiled.load(probe.request(case.compiled.source), probe.recordings)
    except AttributeError as error:
        sys.exit(f"{parser.prog}: {error}. If that is a custom op, add --import MODULE")
    except (OSError, ImportError, RuntimeError, pickle.UnpicklingError) as error:
        sys.exit(f"{parser.prog}: {error}")
    fault = case.judge(case.experiment.run(case.compiled, case.args))
    print(fault or "It agrees with eager")
    sys.exit(bool(fault))


if __name__ == "__main__":
    _main()
