import csv
import json
import math
import os
import signal
import time

import pytest

from ipubench import load_config
from ipubench.analysis.evidence import Evidence
from ipubench.analysis.tune.confirm import judge
from ipubench.analysis.tune.measure import Measurer
from ipubench.analysis.tune.state import SavedSearch
from ipubench.analysis.verdict import Estimate
from ipubench.jobs.config.tuning.candidates import ACCUMULATION, BATCH
from ipubench.jobs.trial import Observed, OutOfTime, TrialInfo, TrialRunError, Turn
from ipubench.jobs.tuning import Measured
from ipubench.probe.speedups.config_facts import THREADS, WORKERS
from ipubench.results.tuning import TrialRow
from tests.analysis.repositories import write_work
from tests.analysis.simulated_search import SimulatedSearch
from tests.support import IPUBENCH, Processes, read_until, workload


def climb(rate, start):
    def measure(value):
        device, loader = rate(value)
        return {"samples_per_sec": min(device, loader), "loader_wait_fraction": max(0, 1 - loader / device)}

    return SimulatedSearch(start, measure, cores=4)


def test_the_search_finds_the_cheapest_best_at_one_global_batch():
    def rate(value):
        return 100 * min(value(THREADS) or 4, 2) * min(value(BATCH), 8), 200 * max(value(WORKERS), 1)

    search = climb(rate, {WORKERS: 0, BATCH: 2, ACCUMULATION: 12})
    assert search.pick().samples_per_sec == 1600 and len(search.rows) < 25
    assert [search.value(search.pick().settings, key) for key in (WORKERS, THREADS)] == [8, 2]
    assert {
        search.value(row.settings, BATCH) * search.value(row.settings, ACCUMULATION) for row in search.rows
    } == {24}


def test_a_config_that_is_already_best_stays():
    assert climb(lambda value: (value(THREADS) or 4, math.inf), {WORKERS: 0}).pick().settings == {}


@pytest.mark.parametrize(
    ("mean", "margin", "is_cheaper", "outcome"),
    [
        (0.3, 0.05, False, "faster"),
        (0.01, 0.02, False, "unchanged"),
        (0.01, 0.02, True, "cheaper"),
        (-0.037, 0.01, True, "unchanged"),
        (-0.3, 0.05, True, "unchanged"),
        (0.1, 0.3, False, "unconfirmed"),
    ],
)
def test_a_gain_is_claimed_only_when_confirmed(mean, margin, is_cheaper, outcome):
    assert judge(Evidence([], Estimate(mean, margin), 5, last=True), is_cheaper) == outcome


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_and_writes_a_config(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("ipubench.trials.pairs._SHORT_SECONDS", (0.5, 0.5))
    monkeypatch.setenv("SAMPLE_SECONDS", "0.02")
    words = "tune", "--config", tiny, *workload("Numbers"), "--benchmark.mode=loader", f"--vary={WORKERS}=0,4"
    with Processes(tmp_path) as processes, processes.start([*IPUBENCH, *words]) as process:
        read_until(process, "the starting config")
        os.killpg(process.pid, signal.SIGINT)
    (first,) = json.loads((tmp_path / "tiny.tuned.state").read_text())["trials"]

    done = cli(*words, "--csv=trials.csv", "--html=trials.html")
    assert "resuming" in done.out and done.json["trials"][0] == first
    assert (done.json["outcome"], done.json["best"]) == ("faster", {WORKERS: 4})
    tuned = load_config(tmp_path / "tiny.tuned.yaml")
    assert (tuned.train_iterator.num_workers, tuned.benchmark.mode, tuned.encoder.max_len) == (
        4,
        "loader",
        64,
    )
    with (tmp_path / "trials.csv").open() as file:
        assert [row[WORKERS] for row in csv.DictReader(file)] == ["", "4"]
    assert (
        "times as fast" in (tmp_path / "trials.html").read_text()
        and not (tmp_path / "tiny.tuned.state").exists()
    )


@pytest.fixture
def cut_short(cli, tiny, monkeypatch):
    """Runs a search whose time is up after the starting config."""
    measure = Measurer.measure

    def only_the_start(measurer, candidate, base, deadline):
        if candidate.settings:
            raise OutOfTime("run", 0)
        return measure(measurer, candidate, base, deadline)

    monkeypatch.setattr(Measurer, "measure", only_the_start)
    return lambda *flags: cli(
        "tune", "--config", tiny, *workload("Numbers", "Linear"), "--trial-seconds=600", *flags
    )


@pytest.mark.slow
def test_an_unfinished_search_is_unconfirmed_and_its_saved_rates_follow_the_machine(cut_short, monkeypatch):
    monkeypatch.setenv("FORWARD_SECONDS", "0.04")
    first = cut_short()
    assert first.json["outcome"] == "unconfirmed" and "nothing that was tried" not in first.out
    assert "go on with  ipubench tune --max-seconds 1200" in first.out
    monkeypatch.setenv("FORWARD_SECONDS", "0.2")
    second = cut_short()
    assert "resuming" in second.out and "the saved ratios were kept" in second.out
    assert second.json["trials"][0]["samples_per_sec"] < 1.05 * 2 / 0.2


def test_a_sweep_whose_start_fails_goes_on_and_resumes_only_what_was_saved(cli, tiny, tmp_path, monkeypatch):
    measured, last = [], [8]

    def measure(measurer, candidate, base, deadline):
        size = candidate.settings.get(BATCH)
        measured.append(size)
        if size is None:
            raise TrialRunError("run", "it ran out of memory")
        if size == last[0]:
            raise OutOfTime("run", 0)
        return Measured(Turn(size, 1.0, 0.1), [TrialInfo()], [Observed()], gain=base and math.log(2))

    monkeypatch.setattr(Measurer, "measure", measure)
    words = "tune", "--config", tiny, f"--vary={BATCH}=1,4,8", "--trial-seconds=600"
    first = cli(*words)
    assert "resuming" not in first.out and not first.json["is_finished"]
    measured.clear()
    last[0] = None
    second = cli(*words)
    assert "resuming after the 3 trials" in second.out and measured == [None, 1, 8]
    assert [row["samples_per_sec"] for row in second.json["trials"]] == [None, 1, 2, 4]
    assert (second.json["outcome"], second.json["is_finished"]) == ("unconfirmed", True)
    assert "gave no result to compare" in second.out and not (tmp_path / "tiny.tuned.state").exists()
    assert load_config(tmp_path / "tiny.tuned.yaml").train_iterator.batch_size == 8


def test_the_state_expires_with_the_repositorys_code(repo, tmp_path):
    def saved():
        search = SavedSearch(tmp_path / "state")
        search.identify("search")
        return search

    saved().add(TrialRow(settings={}, status="ok", seconds=1))
    (repo / "notes.md").write_text("no code")
    assert len(saved().rows) == 1
    write_work(repo, compute=0.031)
    stale = saved()
    assert not stale.rows and "discarded" in stale.notes[0]


@pytest.mark.parametrize(
    "text",
    ['{"schema_version": 1, "kind": "tune_state", "tri', '{"schema_version": 1, "kind": "tune_state"}', "\0"],
)
def test_a_damaged_state_is_refused_with_the_fix(cli, tiny, tmp_path, text):
    (tmp_path / "tiny.tuned.state").write_text(text)
    done = cli("tune", "--config", tiny)
    assert done.code == 2 and "tiny.tuned.state" in done.err and "delete it" in done.err
    assert (tmp_path / "tiny.tuned.state").read_text() == text


@pytest.mark.slow
def test_trials_that_hang_crash_or_run_out_of_memory_are_rows(cli, tiny, monkeypatch):
    def impatient(measurer, candidate, base, deadline):
        """Only the last trial gets a limit that a busy machine could exceed."""
        if candidate.settings.get(BATCH) == 3:
            deadline = time.monotonic() + 10
        return measure(measurer, candidate, base, deadline)

    measure = Measurer.measure
    monkeypatch.setattr(Measurer, "measure", impatient)
    flags = *workload("Numbers", "Fussy"), f"--vary={BATCH}=4,5,3"
    done = cli("tune", "--config", tiny, *flags)
    rows = done.json["trials"]
    assert [row["status"] for row in rows] == ["ok", "failed", "failed", "timeout"]
    assert "SIGSEGV" in rows[1]["error"] and "out of memory" in rows[2]["error"]
    assert (done.code, done.json["best"]) == (0, {BATCH: 2}) and "no gain" in done.out


@pytest.mark.slow
def test_instance_counts_give_a_scaling_table(cli, tiny, few_pairs):
    few_pairs(0)
    done = cli("tune", "--config", tiny, "--benchmark.mode=loader", "--vary=instances=1,2")
    one, two = done.json["scaling"]
    assert (one["efficiency"], two["instances"]) == (1, 2) and "efficiency" in done.out
    assert two["efficiency"] == pytest.approx(two["samples_per_sec"] / (2 * one["samples_per_sec"]))


def test_bad_requests_are_refused_before_any_trial(cli, tiny, tmp_path):
    for vary in ("workers", f"{WORKERS}=1,many", "train_iterator.workers=1", "instances=0"):
        assert cli("tune", "--config", tiny, "--vary", vary).code == 2
    (tmp_path / "tiny.tuned.yaml").write_text("# mine")
    assert "will not be replaced" in cli("tune", "--config", tiny).err


def test_a_trial_that_timed_out_is_named_and_tried_again(cli, tiny, monkeypatch):
    measured = []

    def measure(measurer, candidate, base, deadline):
        measured.append(candidate.settings.get(BATCH))
        if measured.count(8) == 1 and measured[-1] == 8:
            raise OutOfTime("run", 0)
        return Measured(Turn(1, 1.0, 0.1), [TrialInfo()], [Observed()], gain=base and -0.1)

    monkeypatch.setattr(Measurer, "measure", measure)
    words = "tune", "--config", tiny, f"--vary={BATCH}=4,8", "--trial-seconds=60"
    first = cli(*words)
    assert "These timed out" in first.out and "nothing that was tried" not in first.out
    again = cli("tune", "--config", tiny, *first.json["resume_arguments"])
    assert again.json["outcome"] == "unchanged" and (measured.count(4), measured.count(8)) == (1, 2)
