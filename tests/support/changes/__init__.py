"""Programs for fresh.py, each with a change that alters its result."""

from support.changes.byways import BYWAYS
from support.changes.corners import CORNERS
from support.changes.everyday import EDITS, ENVIRONMENT, MODES, MODULES, PATCHES, TENSORS, VALUES
from support.changes.machinery import MACHINERY

CHANGES = {
    "machinery": MACHINERY,
    "corner": CORNERS,
    "byway": BYWAYS,
    "edit": EDITS,
    "patch": PATCHES,
    "value": VALUES,
    "environment": ENVIRONMENT,
    "module": MODULES,
    "mode": MODES,
    "tensor": TENSORS,
}
