"""Switch autograd's anomaly detection off. It records a stack for every operator and checks every gradient."""

from __future__ import annotations

import contextlib

import torch

FIX = "Remove it, or pass False: torch.autograd.set_detect_anomaly(False)."
_undo = contextlib.ExitStack()


def applies() -> str | None:
    return "anomaly detection is on" if torch.is_anomaly_enabled() else None


def enable() -> None:
    switch = torch.set_anomaly_enabled
    wanted = [torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()]
    _undo.callback(lambda: switch(*wanted))
    _undo.callback(setattr, torch, "set_anomaly_enabled", switch)
    switch(False, True)
    # A script may switch it on again in every step.
    torch.set_anomaly_enabled = lambda *_: None


def disable() -> None:
    _undo.close()
