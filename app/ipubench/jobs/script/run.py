"""One run of a script, which takes steps on request."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Sequence

from ipubench.host.machine import peak_memory_bytes
from ipubench.jobs.script.process import ScriptProcess
from ipubench.jobs.script.steps import ScriptStep, StepReader, in_lockstep
from ipubench.jobs.trial import TrialInputError, TrialRunError
from ipubench.probe.messages import Answer, LoaderInfo, Request, receive
from ipubench.results.rank import Counts
from ipubench.results.validity import why_invalid

if TYPE_CHECKING:
    from ipubench.jobs.script.job import ScriptJob

_WARMUP_STEPS = 5
_TRACED_STEPS = 4
"""Enough to use up the batches that a script has read ahead."""
_STEPS_PER_REQUEST = 1000
"""The probe holds its records until it answers, which would otherwise add to the script's peak memory."""
_FEWEST_UPDATES_CHECKED = 10
"""GradScaler skips its first few updates while it lowers the scale."""

Ranks = Sequence[Sequence[ScriptStep]]
"""Each rank's steps."""


class ScriptRun:
    """`advance` has the script take steps, and `read` returns all that it has taken since the last call."""

    def __init__(self, script: ScriptJob, is_paired: bool) -> None:
        self.script = script
        self.process = ScriptProcess(script, is_paired)
        self.steps_taken = 0
        self.has_ended = False
        self.peak_memory_bytes = 0
        self.latest: Answer
        """Rank 0's latest answer."""
        self.counters: list[Counts] = []
        """Each rank's, in its latest answer."""
        self.fingerprints: list[int] = []
        """Of rank 0's batches, if its loading is seeded."""
        self._deadline, self._has_traced_aside = math.inf, False
        self._readers: list[StepReader] = []

    def first_step(self, deadline: float) -> None:
        self.process.await_ranks(deadline)
        self._readers = [StepReader(self.script.samples_per_step) for _ in self.process.ranks]
        answers = [receive(rank.connection) for rank in self.process.ranks]
        if None in answers:
            raise self.process.failure(steps=0)
        self._add(answers, None)
        self._keep(answers)

    def warm_up(self, steps: int, deadline: float) -> None:
        """As `advance`, but some of these steps are traced if the first left the samples in doubt."""
        # Tracing would make compiled code run eagerly, and so leave its compilation to the measured steps.
        if not self.process.ranks[0].introduction.uses_compile and self._needs_tracing(is_free=True):
            traced = max(min(_TRACED_STEPS, steps - 1), 0)
            self.advance(traced, deadline, "sources")
            steps -= traced
        self.advance(steps, deadline)

    def advance(
        self, steps: int, deadline: float, profile: str | None = None, replay: int | None = None
    ) -> None:
        """If the script ends first without an error, `has_ended` becomes true."""
        self._deadline, progressed, done = deadline, self.process.progressed, 0
        self.process.progressed = lambda count: progressed(done + count)
        try:
            while done < steps and not self.has_ended:
                if done:
                    progressed(done)
                count = steps if profile else min(steps - done, _STEPS_PER_REQUEST)
                self._keep(self._ask(Request(count, profile, None if done else replay), deadline))
                done += count
        finally:
            self.process.progressed = progressed

    def read(self) -> Ranks:
        if not (self._has_traced_aside or self.has_ended) and self._needs_tracing(is_free=False):
            self._has_traced_aside, before = True, self._readers[0].unread_steps
            self._ask(Request(_TRACED_STEPS, "sources"), self._deadline)
            return in_lockstep([reader.read()[:before] for reader in self._readers])
        return in_lockstep([reader.read() for reader in self._readers])

    def take_aside(self, steps: int, deadline: float, profile: str) -> tuple[Ranks, list[Answer]]:
        """Take steps that are not measured, and whose memory is not the script's. Call `read` first."""
        answers = [] if self.has_ended else self._ask(Request(steps, profile), deadline)
        return [reader.read() for reader in self._readers], [answer for answer in answers if answer]

    def loader(self, dataset: int | None = None) -> LoaderInfo:
        """By default, the training loader that was drawn from last."""
        return self.latest.loaders.get(dataset or self._readers[0].dataset or 0, LoaderInfo())

    def warmup_steps(self, loader: LoaderInfo) -> int:
        """By default, also long enough to use up what the workers loaded during the slow first step."""
        given = self.script.warmup_steps
        return _WARMUP_STEPS + loader.prefetched if given is None else given

    def measure_memory(self) -> None:
        for rank in self.process.ranks:
            self.peak_memory_bytes = max(self.peak_memory_bytes, peak_memory_bytes(rank.introduction.pid))

    def check_samples(self, ranks: Ranks) -> None:
        """Refuse steps whose samples cannot be known."""
        for taken in (taken for steps in ranks for taken in steps if not taken.is_counted):
            raise TrialInputError(
                self.process.name,
                f"its samples cannot be counted: {taken.explanation}. Give --samples-per-step N, the samples "
                "behind one weight update in each rank",
            )

    def check_valid(self, ranks: Ranks) -> None:
        for steps in ranks:
            if problem := why_invalid([taken.step for taken in steps], _FEWEST_UPDATES_CHECKED):
                raise TrialRunError(self.process.name, problem)

    def _needs_tracing(self, is_free: bool) -> bool:
        return any(reader.needs_tracing(is_free) for reader in self._readers)

    def _ask(self, request: Request, deadline: float) -> list[Answer | None]:
        answers = self.process.ask(deadline, request)
        self.has_ended = any(answer is None or answer.ended for answer in answers)
        self._add(answers, request.profile)
        if self.has_ended and self.process.has_failed():
            raise self.process.failure(self.steps_taken)
        return answers

    def _add(self, answers: Sequence[Answer | None], profile: str | None) -> None:
        count = min(len(answer.steps) if answer else 0 for answer in answers)
        self.steps_taken += count
        self.fingerprints += answers[0].fingerprints if answers[0] else ()
        for reader, answer in zip(self._readers, answers):
            for record in answer.steps[:count] if answer else ():
                reader.add(record, is_traced=profile == "sources")

    def _keep(self, answers: Sequence[Answer | None]) -> None:
        peaks = (answer.peak_memory_bytes for answer in answers if answer)
        self.peak_memory_bytes = max([self.peak_memory_bytes, *peaks])
        self.latest = answers[0] or self.latest
        self.counters = [answer.counters if answer else {} for answer in answers]
