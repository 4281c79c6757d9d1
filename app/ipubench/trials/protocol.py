"""What is said to `python -m ipubench.trial DESCRIPTOR`, and what it answers.

A gate talks to trials of other revisions, so the protocol is tiny. Within a version, fields may be added
but not changed. Messages are JSON objects, on the multiprocessing connection with that descriptor:

    in   {"protocol": 1, "config": PATH, "overrides": {KEY: VALUE}}
    out  {"stride": STEPS, "step_seconds": S, "backend": NAME, "config": {...}}, when warm; or
         {"exclusive": true}, if no second process could hold the device
    in   {"steps": N}, best a multiple of the stride
    out  {"samples": N, "seconds": S, "loader_seconds": S}, and so on, turn after turn

Any answer may be {"error": TEXT, "bad_input": BOOL} instead.
"""

from __future__ import annotations

import json
from multiprocessing.connection import Connection
from typing import Any

PROTOCOL = 1


def send(connection: Connection, **message: Any) -> None:
    connection.send_bytes(json.dumps(message).encode())
