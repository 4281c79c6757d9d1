"""One run of a script, which takes steps on request."""

from __future__ import annotations

from typing import TYPE_CHECKING, Sequence

from ipubench.host.machine import peak_memory_bytes
from ipubench.jobs.script.process import ScriptProcess
from ipubench.jobs.script.steps import ScriptStep, StepReader, in_lockstep
from ipubench.jobs.trial import TrialInputError, TrialRunError
from ipubench.probe.costs import Cost
from ipubench.probe.messages import Answer, LoaderInfo, Request, StepRecord, receive
from ipubench.results.validity import why_invalid

if TYPE_CHECKING:
    from ipubench.jobs.script.job import ScriptJob

_WARMUP_STEPS = 5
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
        self._unread: list[list[StepRecord]] = []
        self._readers: list[StepReader] = []

    @property
    def costs(self) -> list[Cost]:
        return self.latest.costs

    def first_step(self, deadline: float) -> None:
        self.process.await_ranks(deadline)
        self._readers = [StepReader(self.script.samples_per_step) for _ in self.process.ranks]
        self._unread = [[] for _ in self.process.ranks]
        answers = [receive(rank.connection) for rank in self.process.ranks]
        if None in answers:
            raise self.process.failure(steps=0)
        self._keep(answers)

    def advance(
        self, steps: int, deadline: float, profile: str | None = None, replay: int | None = None
    ) -> None:
        """If the script ends first without an error, `has_ended` becomes true."""
        if not steps or self.has_ended:
            return
        answers = self.process.ask(deadline, Request(steps, profile, replay))
        self.has_ended = any(answer is None or answer.ended for answer in answers)
        self._keep(answers)
        if self.has_ended and self.process.has_failed():
            raise self.process.failure(self.steps_taken)

    def read(self) -> Ranks:
        unread, self._unread = self._unread, [[] for _ in self._unread]
        return in_lockstep([reader.read(records) for reader, records in zip(self._readers, unread)])

    def loader(self, dataset: int | None = None) -> LoaderInfo:
        """By default, the loader that the unread steps drew from last."""
        spans = (span for record in self._unread[0] for span in record.spans)
        drawn = [dataset, *(span.dataset for span in spans if span.kind == "batch")]
        return self.latest.loaders.get(dataset or drawn[-1] or 0, LoaderInfo())

    def warmup_steps(self, loader: LoaderInfo) -> int:
        """By default, also long enough to use up what the workers loaded during the slow first step."""
        given = self.script.warmup_steps
        return _WARMUP_STEPS + loader.prefetched if given is None else given

    def measure_memory(self) -> None:
        for rank in self.process.ranks:
            self.peak_memory_bytes = max(self.peak_memory_bytes, peak_memory_bytes(rank.introduction.pid))

    def check_samples(self, ranks: Ranks) -> None:
        """Refuse steps whose samples cannot be known."""
        if self.script.samples_per_step:
            return
        totals = [sum(one.step.samples for one in together) for together in zip(*ranks)]
        if self.latest.draws_in_background:
            why = "it draws its batches on another thread"
        elif not all(one.is_counted for steps in ranks for one in steps):
            why = "its loader has no batch_size, or makes batches whose size cannot be read"
        elif not any(totals):
            why = "its steps draw no batch from a torch, ipubench or PopTorch DataLoader"
        elif 2 * totals.count(0) >= len(totals) > 2:
            why = "it makes several weight updates from each batch that it draws"
        else:
            return
        raise TrialInputError(
            self.process.name,
            f"its samples cannot be counted, because {why}; give --samples-per-step N, the samples behind one "
            "weight update in each rank",
        )

    def check_valid(self, ranks: Ranks) -> None:
        for steps in ranks:
            if problem := why_invalid([taken.step for taken in steps], _FEWEST_UPDATES_CHECKED):
                raise TrialRunError(self.process.name, problem)

    def _keep(self, answers: Sequence[Answer | None]) -> None:
        count = min(len(answer.steps) if answer else 0 for answer in answers)
        self.steps_taken += count
        for unread, answer in zip(self._unread, answers):
            if answer:
                unread += answer.steps[:count]
                self.peak_memory_bytes = max(self.peak_memory_bytes, answer.peak_memory_bytes)
        self.latest = answers[0] or self.latest
