"""Speed targets, as ratios against peers. Run one from the repository root: python -m benchmarks.NAME"""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "app"))
