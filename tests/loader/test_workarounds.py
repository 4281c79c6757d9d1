"""What depends on another library's internals warns of a version that is not tested."""

import re
import warnings

import pytest
import torch

from ipubench.loader import DataLoader, prepare
from ipubench.loader.workarounds import TESTED_VERSIONS, warn_if_untested
from tests.loader.samples import ROOT, Pids


@pytest.fixture(autouse=True)
def no_warning_given_yet():
    warn_if_untested.cache_clear()
    yield
    warn_if_untested.cache_clear()


@pytest.mark.parametrize("package", TESTED_VERSIONS)
def test_the_tested_versions_are_the_pinned_ones(package):
    pins = (ROOT / "requirements-test.txt").read_text()
    versions = re.findall(rf"^{package.replace('_', '-')}==(\d+)\.(\d+)", pins, re.MULTILINE)
    numbers = [(int(major), int(minor)) for major, minor in versions]
    assert TESTED_VERSIONS[package] == (min(numbers), max(numbers))


@pytest.mark.parametrize(("version", "count"), [("2.0.1+cpu", 0), ("2.13.9", 0), ("2.100.0a0+git1", 1)])
def test_worker_threads_warn_once_of_an_untested_torch(monkeypatch, version, count):
    monkeypatch.setattr(torch, "__version__", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(DataLoader(Pids(), 20))
        assert not caught
        for _ in range(2):
            assert len(list(DataLoader(Pids(), 20, num_workers=1, worker_mode="thread"))) == 2
    assert sum(f"untested with torch {version}" in str(warning.message) for warning in caught) == count


def test_an_untested_accelerate_gives_a_warning(monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    monkeypatch.setattr(accelerate, "__version__", "9.0.0")
    try:
        with pytest.warns(UserWarning, match="untested with accelerate 9.0.0"):
            batches = list(prepare(accelerate.Accelerator(cpu=True), DataLoader(range(4), 2)))
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3]]
