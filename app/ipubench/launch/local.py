"""`--instances N`: starts several instances on this host, through the launcher behind torchrun."""

from __future__ import annotations

import logging
import os
import signal
import sys
import uuid
from typing import Sequence

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from ipubench.errors import Exit, RunError
from ipubench.host.signals import how_it_ended, signal_name
from ipubench.launch.children import child_variables


def launch_instances(count: int, arguments: Sequence[str]) -> int:
    """Run `ipubench ARGUMENTS` in `count` instances, and return the job's exit code."""
    os.environ.update(child_variables())
    # The launcher would log a long report of each failure, after the instance has already given the cause.
    logging.disable(logging.ERROR)
    # In torch 2.0 this method raises for a signal that has no name, which loses the failure.
    ProcessFailure.signal_name = lambda self: signal_name(-self.exitcode)  # type: ignore[method-assign]
    settings = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        monitor_interval=0.1,
    )
    try:
        elastic_launch(settings, sys.executable)("-m", "ipubench", *arguments)
    except SignalException as error:
        return 128 + int(error.sigval)
    except ChildFailedError as error:
        # The launcher ends the others with SIGTERM, so they are not the cause.
        codes = {index: failure.exitcode for index, failure in error.failures.items()}
        index = min(codes, key=lambda index: (codes[index] == -signal.SIGTERM, codes[index] > 0))
        if codes[index] in (Exit.BAD_INPUT, Exit.FAILED) or (index, codes[index]) == (0, Exit.REGRESSION):
            return int(codes[index])
        if codes[index] < 0 and Exit.FAILED in codes.values():  # it hung, so the launcher killed it
            raise RunError(f"instance {index} was ended by {signal_name(-codes[index])}") from None
        raise RunError(f"instance {index} {how_it_ended(codes[index])}") from None
    return Exit.OK
