"""The real Lightning, Accelerate and transformers, on two CPU ranks.

One launch runs all of a script's scenarios, and one test checks them all, so that parallel test workers do
not each repeat the launch.
"""

import importlib.util
import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from tests.loader.frameworks.common import BATCH, CASES, LENGTH, OWN_CASES
from tests.loader.samples import ROOT

pytestmark = pytest.mark.timeout(900)

EVERYTHING = list(range(LENGTH))
OURS = "ipubench.loader."


def launch(script, ranks, folder):
    """Run a script as torchrun would, and return each scenario's reports, one for each rank."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc_per_node {ranks} --master_addr 127.0.0.1 --master_port {port}"
    )
    command = [
        sys.executable,
        *(torchrun.split() if ranks > 1 else []),
        "-m",
        f"tests.loader.frameworks.{script}",
    ]
    variables = {"PYTHONPATH": f"{ROOT / 'app'}{os.pathsep}{ROOT}", "HF_HUB_OFFLINE": "1", "USE_TF": "0"}
    if sys.platform == "linux":
        variables["GLOO_SOCKET_IFNAME"] = "lo"
    with subprocess.Popen(
        [*command, str(folder)],
        cwd=folder,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output = process.communicate()[0]
        finally:
            process.terminate()  # torchrun passes this on to the ranks
    assert process.returncode == 0, output[-6000:]
    reports = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [report[name] for report in reports] for name in reports[0]}


def needs(*modules):
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def without_loader(report):
    if isinstance(report, list):
        return [without_loader(item) for item in report]
    if isinstance(report, dict):
        return {key: without_loader(value) for key, value in report.items() if key != "loader"}
    return report


def check_equal_to_torch(results, ours, theirs):
    assert without_loader(results[ours]) == without_loader(results[theirs]), ours


def epochs_of(report):
    batches = report["batches"]
    half = len(batches) // 2
    return [[index for batch in part for index in batch] for part in (batches[:half], batches[half:])]


def check_split_once(name, ranks, shuffled):
    """In each of two epochs the ranks take equally many steps and cover the data, with only padding twice."""
    assert len(ranks[0]["batches"]) == len(ranks[1]["batches"]), name
    assert ranks[0]["weights"] == ranks[1]["weights"], name
    first, second = (left + right for left, right in zip(*map(epochs_of, ranks)))
    for epoch in first, second:
        assert sorted(set(epoch)) == EVERYTHING, name
        assert len(epoch) < LENGTH + 2 * BATCH, name
    assert (first != second) == shuffled, name


def check_resumes(name, ranks):
    for runs in ranks:
        whole, resumed = runs["whole"], runs["resumed"]
        assert 0 < len(resumed["batches"]) < len(whole["batches"]), name
        assert resumed["batches"] == whole["batches"][-len(resumed["batches"]) :], name
        assert resumed["weights"] == whole["weights"], name


def check_own_draws(name, ranks):
    """With `seed`, no two samples get the same noise, on any rank or in any epoch."""
    draws = ranks[0]["inputs"] + ranks[1]["inputs"]
    assert len(set(draws)) == len(draws), name


def whole(ranks):
    return [runs["whole"] for runs in ranks]


def is_shuffled(case):
    return case not in ("in order", "background", "iterable", "dp iterable")


@needs("lightning")
@pytest.mark.slow
def test_lightning_and_fabric_on_two_ranks(tmp_path):
    results = launch("lightning_script", 2, tmp_path)
    for way in "trainer", "hook", "fabric":
        for case in CASES:
            check_equal_to_torch(results, f"{way}/{case}/ipubench", f"{way}/{case}/torch")
        # With either loader, Lightning leaves an iterable dataset unsplit, and drop_last drops samples.
        for case in sorted({*CASES, *OWN_CASES} - {"iterable", "workers"}):
            name = f"{way}/{case}/ipubench"
            ranks = whole(results[name]) if way == "fabric" else results[name]
            assert ranks[0]["loader"].startswith(OURS), name
            # For training, the Trainer shuffles whatever it shards. Fabric keeps the loader's choice.
            if case not in ("sampler", "batch sampler"):
                shuffled = is_shuffled(case) or (way != "fabric" and not case.startswith("dp"))
                check_split_once(name, ranks, shuffled)
            if case in ("seed", "dp"):
                check_own_draws(name, ranks)
    check_equal_to_torch(results, "predict/in order/ipubench", "predict/in order/torch")
    assert sorted(index for rank in results["predict/seed/ipubench"] for index in rank) == EVERYTHING
    first, second = results["predict/dp/ipubench"]
    assert (sorted({*first, *second}), len(first + second)) == (EVERYTHING, LENGTH + 1)
    check_equal_to_torch(results, "resume/ipubench", "resume/torch")
    for name in "ipubench", "step None", "step 2", "step 5":
        check_resumes(name, results[f"resume/{name}"])


@pytest.mark.slow
@needs("lightning")
def test_lightning_on_one_device(tmp_path):
    results = launch("lightning_script", 1, tmp_path)
    for case in "shuffled", "persistent":
        check_equal_to_torch(results, f"trainer/{case}/ipubench", f"trainer/{case}/torch")
    for name, ranks in results.items():
        if name.startswith("resume"):
            check_resumes(name, ranks)


@needs("accelerate", "transformers")
@pytest.mark.slow
def test_accelerate_and_transformers_on_two_ranks(tmp_path):
    results = launch("accelerate_script", 2, tmp_path)
    for way in "plain", "fast":
        for case in CASES:
            check_equal_to_torch(results, f"{way}/{case}/ipubench", f"plain/{case}/torch")
        for case in sorted({*CASES, *OWN_CASES} - {"workers"}):
            name = f"{way}/{case}/ipubench"
            ranks = whole(results[name])
            check_split_once(name, ranks, is_shuffled(case))
            assert ranks[0]["loader"].startswith(OURS) == (way == "fast" or case.startswith("dp")), name
        for report in whole(results[f"{way}/in order/ipubench"]):
            assert report["gathered"] == 2 * EVERYTHING
            # Five steps an epoch, two to an update: the fifth must sync too.
            assert report["synced"] == 2 * [False, True, False, True, True]
        for case in "shuffled", "persistent":
            check_equal_to_torch(results, f"trainer/{way}/{case}/ipubench", f"trainer/plain/{case}/torch")
        for case in "shuffled", "seed", "dp":
            name = f"trainer/{way}/{case}/ipubench"
            ranks = whole(results[name])
            check_split_once(name, ranks, shuffled=True)
            assert ranks[0]["loader"].startswith(OURS) == (way == "fast" or case == "dp"), name
    check_own_draws("seed", whole(results["fast/seed/ipubench"]))
    check_equal_to_torch(results, "trainer/own loader/fast", "trainer/own loader/plain")
    assert whole(results["trainer/own loader/fast"])[0]["loader"].startswith(OURS)
    for option in "split_batches", "dispatch_batches", "sharded stream", "seedable", "batches as sampler":
        check_equal_to_torch(results, f"option/{option}/ipubench", f"option/{option}/torch")

    # Without workers, then with them. torch 2.0 numbers the shards of ranks' workers in another order.
    compared = 2 if torch.__version__ >= "2.1" else 1
    for ours, theirs in zip(results["datapipe/ipubench"], results["datapipe/torch"]):
        assert ours[:compared] == theirs[:compared]
    for ranks in (*zip(*results["datapipe/ipubench"]), results["datapipe/dp"]):
        first, second = (left + right for left, right in zip(*ranks))
        assert sorted(first) == sorted(second) == list(range(32)) and first != second

    guards = results["guards"][0]
    for name, cause in ("strategy", "batch_strategy"), ("generator", "not an IterableDataset"):
        # Accelerate 1.0 refuses these itself, before the loader can.
        assert guards[name].startswith("error") and (cause in guards[name] or "even_batches" in guards[name])
    assert guards["dp"].startswith("warning") and "gather_for_metrics" in guards["dp"]
    assert guards["dp by function"].startswith("error") and "twice" in guards["dp by function"]
    assert (
        guards["dp iterable skipped"].startswith("error")
        and "lose the split" in guards["dp iterable skipped"]
    )
    assert "ipubench.loader.prepare" in guards["seed"] and guards["seed fast"] == ""
