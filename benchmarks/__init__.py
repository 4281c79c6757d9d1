"""Speed targets, as ratios against peers. Run one from the repository root: python -m benchmarks.NAME"""

import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "app"))

# With the repository on the path, transformers would take its datasets/ folder for the library of that name.
if not getattr(find_spec("datasets"), "origin", None):
    sys.modules["datasets"] = None
