"""A trial for jobs that cannot stay alive beside another: each turn is a whole `ipubench train`."""

from __future__ import annotations

import contextlib
import time

from ipubench.config import as_text
from ipubench.jobs.process import ProcessGroup
from ipubench.jobs.trial import KEPT_LOSSES, Observed, OutOfTime, TrialInfo, TrialSpec, Turn
from ipubench.results.records import read_record
from ipubench.results.result import Result
from ipubench.results.statistics import relative_error

_POLL_SECONDS = 0.05


class WholeRuns:
    def __init__(self, spec: TrialSpec) -> None:
        self.name, self.info = spec.name, TrialInfo()
        self.stride, self.step_seconds = 1, float("inf")
        self.longest_answer = 0.0
        self._spec, self._observed = spec, Observed()

    def turn(self, steps: int, deadline: float, profile: str | None = None) -> Turn:
        spec, start = self._spec, time.monotonic()
        length = {"benchmark.steps": spec.whole_run_steps} if spec.whole_run_steps else {}
        overrides = [f"--{key}={as_text(value)}" for key, value in {**spec.overrides, **length}.items()]
        with contextlib.closing(ProcessGroup(spec)) as group:
            output = group.folder / "result.json"
            flags = [f"--config={spec.config}", f"--output={output}", f"--instances={spec.instances}"]
            group.start_python(["-m", "ipubench", "train", *flags, *overrides])
            code = group.wait(deadline, _POLL_SECONDS)
            if code is None:
                raise OutOfTime(spec.name, time.monotonic() - start)
            if code:
                raise group.failure()
            result = read_record(output, Result)
        self.longest_answer = max(self.longest_answer, time.monotonic() - start)
        plan = result.plan
        self.info = TrialInfo(
            result.backend,
            result.config,
            plan.steps,
            plan.steps_per_epoch,
            result.micro_batches_per_pass,
            matmul_library=result.matmul_library,
        )
        # A run that was measured a second time has the losses of later steps.
        losses = result.losses[:KEPT_LOSSES] if result.steps_before in (None, plan.warmup_steps) else []
        self._observed = Observed(result.peak_memory_bytes, result.peak_device_memory_bytes, losses)
        waited = result.seconds * result.loader_wait_fraction
        return Turn(
            result.samples,
            result.seconds,
            waited,
            plan.steps,
            error=relative_error(result.step_seconds),
            latency_percentiles=result.latency_percentiles,
        )

    def observed(self) -> Observed:
        return self._observed

    def processor_seconds(self) -> float:
        return 0.0  # between turns there is no process

    def close(self) -> None:
        pass
