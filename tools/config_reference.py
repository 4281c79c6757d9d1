"""Writes docs/config-keys.md from the schema: python -m tools.config_reference"""

from __future__ import annotations

import json
import sys
from itertools import groupby
from pathlib import Path
from typing import Literal, get_args, get_origin

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "app"))

from ipubench.config.fields import Mark  # noqa: E402
from ipubench.workloads.registry import config_schema  # noqa: E402

PAGE = ROOT / "docs/config-keys.md"
_UNUSED = ("val_dataset", "val_iterator", "checkpoints", "compute_cer")
_OPENING = f"""\
# Config keys

Generated from the schema by `python -m tools.config_reference`. [config.md](config.md) explains files and
overrides. A key that "follows" another takes its value unless it is given.

Graphcore's sections {", ".join(f"`{name}`" for name in _UNUSED)} are checked, and have no effect.
"""


def reference() -> str:
    lines, schema = [_OPENING], config_schema()
    unused = schema.marked(Mark.UNUSED)
    for section, members in groupby(schema.all_keys().items(), lambda entry: entry[0].partition(".")[0]):
        if section in _UNUSED:
            continue
        lines += [f"## {section}\n", "| key | default | meaning |", "|---|---|---|"]
        ignored = []
        for key, field in members:
            name = key.partition(".")[2]
            if key in unused:
                hint = (field.description or "").rstrip(".")
                ignored.append(f"`{name}` ({hint[0].lower()}{hint[1:]})" if hint else f"`{name}`")
                continue
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices[1:] else ""
            default = field.default if isinstance(field.default, str) else json.dumps(field.default)
            lines.append(f"| `{name}` | `{default}` | {field.description}{listed} |")
        lines.append(f"\nWithout effect: {', '.join(ignored)}.\n" if ignored else "")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(reference())
