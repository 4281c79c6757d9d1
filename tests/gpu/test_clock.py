"""The device clock on the simulated GPUs. Queued work cannot end early, so these bounds hold on a busy machine."""

import time

import pytest
import torch

from ipubench.probe.device import clock_in_use, keep_peaks_across_resets
from ipubench.probe.memory.holders import Sizer
from ipubench.probe.memory.limits import tightest_limit
from ipubench.probe.profiling.profilers import Surveyor

CPU = torch.device("cpu")


def test_a_mark_is_the_time_of_the_device_and_does_not_wait_for_it(gpu):
    gpu.allocate(1)
    clock = clock_in_use([CPU])  # as with an offloaded optimizer
    gpu.launch(1000)
    start = clock.mark()
    assert clock.is_asynchronous and clock.device_name == gpu.NAME and not start.query()


def test_marks_follow_the_current_stream(gpu):
    gpu.allocate(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        clock = clock_in_use()
    start = clock.restart()
    gpu.launch(0.2)
    mark = clock.mark()
    end = clock.synchronize()
    assert start + 0.15 < clock.seconds(mark) and end >= start + 0.2


def test_waits_and_memory_cover_every_gpu_in_use(gpu):
    gpu.allocate(10)
    gpu.allocate(30, device=1)
    clock, start = clock_in_use(), time.perf_counter()
    gpu.launch(0.1, device=1)
    assert clock.synchronize() >= start + 0.1
    assert (clock.peak_memory(), clock.memory_share()) == (40 * gpu.BLOCK_BYTES, 0.3)


def test_a_process_that_leaves_the_gpus_empty_is_timed_on_the_host(gpu):
    clock = clock_in_use([CPU])
    assert not clock.is_asynchronous and clock.peak_memory() is None


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("reset", ["reset_peak_memory_stats", "reset_max_memory_allocated"])
def test_the_peak_survives_a_reset_by_the_script(gpu, monkeypatch, reset):
    accelerator = getattr(torch, "accelerator", None)
    for module in (torch.cuda, torch.cuda.memory, accelerator, getattr(accelerator, "memory", None)):
        if hasattr(module, "reset_peak_memory_stats"):  # so that the hooks are removed after the test
            monkeypatch.setattr(module, "reset_peak_memory_stats", module.reset_peak_memory_stats)
    keep_peaks_across_resets()
    gpu.allocate(50)
    gpu.free(40)
    getattr(torch.cuda, reset)()
    assert torch.cuda.max_memory_allocated() == 10 * gpu.BLOCK_BYTES
    assert (clock_in_use().peak_memory(), clock_in_use().memory_share()) == (50 * gpu.BLOCK_BYTES, 0.5)


def test_a_survey_names_the_script_s_synchronisation_and_leaves_out_its_own(gpu):
    gpu.allocate(1)
    surveyor = Surveyor(clock := clock_in_use())
    surveyor.start()
    torch.cuda.synchronize()
    gpu.launch(0.5)
    clock.synchronize()
    surveyor.stop()
    assert ["torch.cuda.sync" in place.name for place in surveyor.survey.device_waits] == [True]
    assert sum(timed.seconds for timed in surveyor.survey.times) < 0.4


def test_the_limit_is_that_of_the_gpu_which_holds_the_model(gpu):
    gpu.allocate(30, device=1)
    assert tightest_limit(is_on_gpu=True).used == 30 * gpu.BLOCK_BYTES


def test_what_the_host_holds_is_not_blamed_for_a_full_gpu(gpu):
    kept = [torch.ones(1000), torch.ones(10).to("cuda"), bytes(1000)]
    assert sum(Sizer([], only_gpu=True).of([kept]).values()) == 40
