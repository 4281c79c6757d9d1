"""The probe's view of memory, in cases that a script on this machine does not reach."""

import _thread
import time

import pytest
import torch

from ipubench.probe.hooks.timeline import Timeline
from ipubench.probe.memory import limits
from ipubench.probe.memory.tracker import MemoryTracker


def test_an_operator_with_no_python_caller_is_charged_to_the_line_that_ran_backward():
    """On a GPU, autograd's own thread calls the tracker straight from C++."""
    timeline, kept = Timeline(), torch.ones(1000)
    tracker = MemoryTracker(timeline)
    with tracker.start(), timeline.span("backward"):
        _thread.start_new_thread(tracker.__torch_dispatch__, (torch.ops.aten.alias.default, (), (kept,)))
        deadline = time.monotonic() + 30
        while not tracker.report().held and time.monotonic() < deadline:
            time.sleep(0.01)
    (held,) = tracker.report().held
    assert (held.what, held.bytes) == ("temporaries of the backward pass", 4000)
    assert held.place.file.endswith("test_memory.py")


@pytest.mark.parametrize(
    "membership, folder, files",
    [
        ("0::/slurm/job/step", "slurm/job", ("memory.max", "memory.current")),
        ("0::/", "", ("memory.max", "memory.current")),
        ("4:memory:/slurm/job/step", "memory/slurm/job", ("memory.limit_in_bytes", "memory.usage_in_bytes")),
    ],
)
def test_a_limit_on_any_cgroup_above_the_process_counts(tmp_path, monkeypatch, membership, folder, files):
    (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    for name, text in zip(
        [*files, "memory.stat"], ["5000", "3000", "active_file 500\ntotal_active_file 500"]
    ):
        (tmp_path / folder / name).write_text(f"{text}\n")
    (tmp_path / "own").write_text(f"{membership}\n")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_OWN_CGROUPS", tmp_path / "own")
    assert limits.tightest_limit(is_on_gpu=False)[1:3] == (5000, 2500)
