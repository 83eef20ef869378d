"""Fail unless `nextaction/` is exactly what the notebooks export. nbdev_export alone would leave orphan modules."""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parent.parent


def modules(root):
    return {file.relative_to(root): file.read_bytes() for file in (root / "nextaction").rglob("*.py")}


with TemporaryDirectory() as scratch:
    shutil.copytree(ROOT / "nbs", Path(scratch, "nbs"))
    shutil.copy(ROOT / "settings.ini", scratch)
    subprocess.run(["nbdev_export"], cwd=scratch, check=True)
    fresh, committed = modules(Path(scratch)), modules(ROOT)

if stale := sorted(str(name) for name in fresh.keys() | committed.keys() if fresh.get(name) != committed.get(name)):
    sys.exit(f"Not what the notebooks export: {', '.join(stale)}. Run make export, and delete any orphan.")
print(f"{len(fresh)} exported modules are current.")
