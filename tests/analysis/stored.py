"""Stored results with chosen rates, made from the version 1 fixture."""

import json

from ipubench.config import flatten, nest
from tests.support import ROOT


def store(path, rate=100.0, **changes):
    """Keywords are dotted keys, with two underscores for each dot."""
    fields = flatten(json.loads((ROOT / "tests/fixtures/result_v1.json").read_text()))
    fields.update(samples_per_sec=rate, interval=[rate * 0.99, rate * 1.01], started=path.name)
    fields["step_seconds"] = [0.1] * len(fields["step_seconds"])
    fields.update({key.replace("__", "."): value for key, value in changes.items()})
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(nest(fields)))
    return path
