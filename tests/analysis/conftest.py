import pytest

from ipubench.trials.pairs import FreshPairs
from tests.analysis.repositories import CONFIG, new_repository, work


@pytest.fixture
def repo(cli, tmp_path, monkeypatch):
    folder = new_repository(tmp_path / "repo", {"bench.yaml": CONFIG, "work.py": work()})
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("ipubench.trials.pairs._SHORT_SECONDS", (0.5, 0.5))
    return folder


@pytest.fixture
def few_pairs(monkeypatch):
    """Call it with a count: each gate's time is then up after that many pairs, however slow the machine is."""
    measure = FreshPairs.measure

    def limit(count):
        def limited(source, long):
            source.taken = getattr(source, "taken", 0) + 1
            return measure(source, long) if source.taken <= count else None

        monkeypatch.setattr(FreshPairs, "measure", limited)

    return limit
