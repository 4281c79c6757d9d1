"""Which backend a run uses, and why."""

from __future__ import annotations

import torch

from ipubench.backends.ipu.executor import is_simulated
from ipubench.backends.ipu.sdk import import_poptorch
from ipubench.config import Config
from ipubench.errors import InputError


def choose_backend(config: Config) -> tuple[str | None, str | None]:
    """The backend's name, or None where only the loader runs; and a sentence on why, if `auto` passed one by."""
    asked, options = config.benchmark.backend, config.ipu_options
    if config.benchmark.mode == "loader":
        return None, None
    if asked == "cpu":
        return asked, None
    if asked == "cuda":
        if problem := _cuda_problem():
            raise InputError(f"benchmark.backend is cuda, but {problem}; install a CUDA build or use cpu")
        return asked, None
    no_ipu = _ipu_problem(config)
    if not no_ipu:
        return "ipu", None
    if asked == "ipu" or options.compile_only or options.use_ipu_model:
        raise InputError(f"this run needs the IPU backend, but {no_ipu}")
    if no_cuda := _cuda_problem():
        return "cpu", f"The backend is cpu, because {no_cuda} and {no_ipu}."
    return "cuda", f"The backend is cuda, because {no_ipu}."


def _cuda_problem() -> str | None:
    if torch.cuda.is_available():
        return None
    return "no CUDA GPU is visible" if torch.version.cuda else f"torch {torch.__version__} has no CUDA"


def _ipu_problem(config: Config) -> str | None:
    try:
        poptorch = import_poptorch()
    except InputError as error:
        return str(error)
    if config.ipu_options.compile_only or is_simulated(config) or poptorch.ipuHardwareIsAvailable():
        return None
    return (
        "PopTorch finds no IPU; check `gc-monitor`, or set ipu_options.use_ipu_model or "
        "ipu_options.compile_only to do without one"
    )
