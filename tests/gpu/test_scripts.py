"""`watch`, `diagnose` and `gate` on the simulated GPU.

Its kernels keep their pace whatever the machine does. A busy machine only adds host time, so the kernels are
long, and what the device is meant to hide is well under their length.
"""

import sys
import uuid

import pytest

from tests.analysis.repositories import new_repository, write
from tests.gpu import simulator
from tests.gpu.script import script
from tests.support import ROOT

KERNEL = 0.1
COMMAND = "--", sys.executable, "train.py"
GATE = "gate", "--base=HEAD", "--no-explain"


@pytest.fixture
def project(cli, tmp_path, monkeypatch):
    """Call it with the files of the base, and those that the candidate changes."""
    monkeypatch.setenv("SIMULATED_GPU_MACHINE", uuid.uuid4().hex)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("ipubench.trials.pairs._SHORT_SECONDS", (2.0, 2.0))

    def make(base, changes=None):
        folder = new_repository(tmp_path / "project", base)
        write(folder, changes or {})
        monkeypatch.chdir(folder)

    return make


@pytest.mark.slow
def test_watch_follows_the_script_off_its_side_stream_and_keeps_its_true_peak(cli, project):
    setup = """
simulator.allocate(40), simulator.free(40), torch.cuda.reset_peak_memory_stats()
simulator.allocate(20, device=1)
with torch.cuda.stream(torch.cuda.Stream()):
    step(torch.ones(2, 2))
"""
    project({"train.py": script(KERNEL, setup=setup)})
    done = cli("watch", "--steps=5", "--warmup-steps=2", *COMMAND)
    assert done.code == 0, done.err
    result = done.json
    assert (result["backend"], result["environment"]["device"]) == ("cuda", simulator.NAME)
    assert result["samples"] == 10 and min(result["step_seconds"]) >= 0.99 * KERNEL
    assert result["phases"]["forward"] >= 0.99 * KERNEL
    assert result["peak_device_memory_bytes"] == (50 + 20) * simulator.BLOCK_BYTES


@pytest.mark.slow
def test_a_window_ends_only_when_every_stream_is_idle(cli, project):
    after_step = "with torch.cuda.stream(side): simulator.launch(0.2)"
    project({"train.py": script(0, setup="side = torch.cuda.Stream()", after_step=after_step)})
    assert cli("watch", "--steps=4", "--warmup-steps=2", *COMMAND).json["seconds"] >= 4 * 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("load", "bottleneck"), [(0.4 * KERNEL, "device"), (2 * KERNEL, "loader")])
def test_diagnose_blames_only_a_loader_that_the_device_cannot_hide(cli, project, load, bottleneck):
    project({"train.py": script(KERNEL, load)})
    done = cli("diagnose", "--steps=16", *COMMAND)
    assert done.code == 0 and done.json["bottleneck"] == bottleneck, done.out + done.err
    if bottleneck == "device":
        assert done.json["perfect_loader_gain_percent"] < 3


@pytest.mark.slow
@pytest.mark.exhaustive
def test_diagnose_names_a_wait_for_the_device_even_if_two_copies_do_not_fit(cli, project):
    project({"train.py": script(KERNEL, percent=70, after_step="print(loss.item())")})
    done = cli("diagnose", "--steps=12", "--max-seconds=280", *COMMAND)
    # On a busy machine, the simulator's own waiting can reach the few per cent from which a function is named.
    causes = [cause for cause in done.json["causes"] if "_wait_until" not in cause["where"]]
    assert [cause["kind"] for cause in causes] == ["device_wait"], done.out + done.err


@pytest.mark.slow
def test_a_gate_catches_an_added_synchronisation(cli, project, few_pairs):
    few_pairs(8)
    # Once the host waits for each step, it can no longer load meanwhile: the rate falls by a fifth.
    base, candidate = (script(KERNEL, KERNEL / 4, after_step=line) for line in ("pass", "loss.item()"))
    project({"train.py": base}, {"train.py": candidate})
    done = cli(*GATE, "--steps=16", *COMMAND)
    assert done.code == 1 and done.json["method"] == "turns", done.out + done.err
    assert done.json["change_percent"] < -19


@pytest.mark.slow
def test_a_gate_passes_host_work_that_the_device_hides(cli, project, few_pairs):
    few_pairs(10)
    project(
        {"train.py": script(KERNEL)}, {"train.py": script(KERNEL, after_step=f"time.sleep({KERNEL / 2})")}
    )
    done = cli(*GATE, "--steps=16", *COMMAND)
    assert done.code == 0 and done.json["method"] == "turns", done.out + done.err


@pytest.mark.slow
def test_long_work_on_the_host_is_no_hang(cli, project, monkeypatch):
    monkeypatch.setattr("ipubench.jobs.script.whole_run.hangs._LEAST_SECONDS", 1)
    setup = """
import psutil
steps = []
def score():  # for longer than the start-up, which a wait must outlast to be a hang
    end = 2 * time.time() - psutil.Process().create_time() + 4
    while time.time() < end: pass
"""
    after_step = "steps.append(0); len(steps) == 4 and score()"
    project({"train.py": script(0.01, setup=setup, after_step=after_step)})
    done = cli("watch", "--steps=5", "--warmup-steps=2", *COMMAND)
    assert done.code == 0, done.err


@pytest.mark.slow
def test_a_candidate_that_fits_only_by_itself_is_measured(cli, project):
    project({"train.py": "import sys\n" + script(0.01, percent="int(sys.argv[1])")})
    done = cli("tune", "--vary=percent=30,80", "--steps=20", *COMMAND, "{percent}")
    assert [row["status"] for row in done.json["trials"]] == ["ok", "ok"], done.out


def assert_memory_regression(done):
    assert done.code == 1, done.out + done.err
    assert (done.json["method"], done.json["failed"]) == ("whole runs", ["memory"])
    assert done.json["memory"]["device"]["change_percent"] == 100


@pytest.mark.slow
def test_a_script_that_no_longer_fits_beside_its_base_is_a_memory_regression(cli, project, few_pairs):
    few_pairs(1)
    project({"train.py": script(0.02, percent=35)}, {"train.py": script(0.02, percent=70)})
    assert_memory_regression(cli(*GATE, "--steps=4", "--memory-threshold=50", *COMMAND))


@pytest.mark.slow
def test_a_config_that_no_longer_fits_beside_its_base_is_a_memory_regression(
    cli, project, few_pairs, monkeypatch
):
    few_pairs(1)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/gpu/site"), prepend=":")
    config = """
workload: {dataset: "tests.gpu.work:Data", model: "tests.gpu.work:Model", params: {percent: %d}}
trainer: {dtype: FLOAT32}
train_iterator: {num_workers: 0}
benchmark: {backend: cuda, steps: 4}
"""
    project({"bench.yaml": config % 35}, {"bench.yaml": config % 70})
    assert_memory_regression(cli(*GATE, "--config=bench.yaml", "--memory-threshold=50"))
