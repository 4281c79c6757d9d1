"""Counting a script's samples, on the spans of simulated training loops."""

import itertools

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ipubench.jobs.script.steps import StepReader, in_lockstep
from ipubench.probe.messages import StepRecord
from ipubench.probe.spans import Span

TRAINING, VALIDATION, SECOND = 1, 2, 3


class Loop:
    """Records spans as the probe would. Each takes one second."""

    def __init__(self):
        self.records, self.samples, self.validation = [], [], []
        self._spans, self._now, self._start, self._used, self._validated = [], 0.0, 0.0, 0, 0.0
        self._epochs = itertools.count(1)

    def add(self, kind, **fields):
        self._spans.append(Span(kind, self._now, self._now + 1, **fields))
        self._now += 1

    def batches(self, dataset, sizes, ahead=0):
        where = {"dataset": dataset, "epoch": next(self._epochs)}
        self.add("iter", **where)
        for at in range(len(sizes) + ahead + 1):
            if at < len(sizes):
                self.add("batch", samples=sizes[at], **where)
            elif at == len(sizes):
                self.add("exhausted", **where)
            if 0 <= at - ahead < len(sizes):
                yield sizes[at - ahead]

    def train(self, size, backwards=1):
        self._used += size
        for _ in range(backwards):
            self.add("forward", trained=True)
            self.add("backward")

    def validate(self, batches=2, ahead=0, stop=None):
        start = self._now
        for _ in itertools.islice(self.batches(VALIDATION, [100] * batches, ahead), stop):
            self.add("forward")
        self._validated += self._now - start

    def update(self):
        self.add("optimizer")
        self.records.append(StepRecord(self._start, self._now, self._spans))
        self.samples.append(self._used)
        self.validation.append(self._validated)
        self._spans, self._start, self._used, self._validated = [], self._now, 0, 0.0

    def check(self):
        steps = StepReader(None).read(self.records)
        assert [one.step.samples for one in steps] == self.samples
        assert [one.validation_seconds for one in steps] == self.validation
        assert all(sum(one.phases.values()) == pytest.approx(one.step.seconds) for one in steps)
        return steps


@given(
    batches=st.integers(1, 12),
    last=st.integers(1, 4),
    accumulation=st.integers(1, 4),
    ahead=st.integers(0, 2),
    backwards=st.integers(1, 3),
    validation=st.sampled_from(["never", "each epoch", "after a step", "before the batch is used"]),
)
@example(batches=2, last=1, accumulation=1, ahead=2, backwards=1, validation="after a step")
@example(batches=3, last=1, accumulation=2, ahead=2, backwards=1, validation="before the batch is used")
def test_each_step_gets_the_samples_that_it_used(batches, last, accumulation, ahead, backwards, validation):
    loop = Loop()
    for _ in range(4):
        for at, size in enumerate(loop.batches(TRAINING, [4] * (batches - 1) + [last], ahead), 1):
            if validation == "before the batch is used" and at == 2:
                loop.validate(ahead=ahead)
            loop.train(size, backwards)
            if at % accumulation == 0 or at == batches:
                loop.update()
                if validation == "after a step" and at == accumulation:
                    loop.validate(ahead=ahead)
        if validation == "each epoch":
            loop.validate(ahead=ahead)
    loop.check()


def test_a_step_may_take_a_batch_from_each_of_two_loaders():
    loop = Loop()
    for _ in range(3):
        for one, other in zip(loop.batches(TRAINING, [4] * 4), loop.batches(SECOND, [7] * 9)):
            loop.train(one + other)
            loop.update()
        loop.validate(batches=9, stop=1)
    loop.check()


def test_a_batch_that_was_read_ahead_of_a_break_never_counts():
    loop = Loop()
    for _ in range(3):
        for size in itertools.islice(loop.batches(TRAINING, [4, 4, 4, 4, 99], ahead=1), 4):
            loop.train(size)
            loop.update()
    loop.check()


def test_an_evaluation_with_gradients_is_not_training():
    loop = Loop()
    for _ in range(3):
        for size in loop.batches(TRAINING, [4] * 4):
            loop.train(size)
            loop.update()
        for _ in loop.batches(VALIDATION, [100] * 2):
            loop.train(0)
    assert [one.step.samples for one in StepReader(None).read(loop.records)] == loop.samples


def test_ranks_that_wait_for_another_s_validation_leave_it_out_too():
    validating, waiting = Loop(), Loop()
    for loop in (validating, waiting):
        for at, size in enumerate(loop.batches(TRAINING, [4] * 4)):
            if at == 2 and loop is validating:
                loop.validate()
            elif at == 2:
                loop._now += validating.validation[2]
            loop.train(size)
            loop.update()
    first, second = in_lockstep([validating.check(), waiting.check()])
    assert [one.step.seconds for one in second] == [one.step.seconds for one in first] == [5, 4, 4, 4]
