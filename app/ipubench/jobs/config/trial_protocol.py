"""The trial protocol: the requests to `python -m ipubench.trial DESCRIPTOR`, and its answers.

A gate talks to trials of other revisions, so the protocol is tiny. Within a version, fields may be added
but not changed. Messages are JSON objects, on the multiprocessing connection with that descriptor:

    in   {"protocol": 1, "config": PATH, "overrides": {KEY: VALUE}}
    out  {"stride": STEPS, "step_seconds": S, "backend": NAME, "config": {...}}, when warm; or
         {"exclusive": true}, if no second process could hold the device
    in   {"steps": N}, best a multiple of the stride
    out  {"samples": N, "seconds": S, "loader_seconds": S}, and so on, turn after turn

Any answer may be {"error": TEXT, "bad_input": BOOL} instead.

These fields were added later, and first_release.py does without them:

    when warm     "run_steps", "steps_per_epoch", "micro_batches_per_pass", "workers", "matmul_library"
    after a turn  "untimed_seconds", the time spent discarding prefetched batches before the clock started;
                  "latencies", the seconds of each batch in inference; "device_memory_bytes", the peak so far;
                  "generated", the fields of a `GeneratedBatch` for each batch of prompts
    in both       "losses", of the steps before any batch was discarded

The first release also ignores "profile" in a request for steps, which asks for "costs", or a "survey" and "counts",
in the answer (see `Trial.turn`); and "alone" in the first request, which says that no other trial needs room.
"""

from __future__ import annotations

import contextlib
import json
import os
from multiprocessing.connection import Connection
from typing import Any

from ipubench.errors import InputError, RunError

PROTOCOL = 1
ERROR_FILE = "IPUBENCH_ERROR_FILE"
"""The variable that names the file in which a whole run leaves its error message."""


def send(connection: Connection, **message: Any) -> None:
    connection.send_bytes(json.dumps(message).encode())


def error_message(error: InputError | RunError) -> dict[str, str | bool]:
    return {"error": str(error), "bad_input": isinstance(error, InputError)}


def report_to_parent(error: InputError | RunError) -> None:
    """In a whole run that a gate started, leave the error where the gate reads it. The first rank's stands."""
    if ERROR_FILE in os.environ:
        with contextlib.suppress(OSError), open(os.environ[ERROR_FILE], "x") as file:
            json.dump(error_message(error), file)
