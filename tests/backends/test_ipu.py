"""The IPU backend, against the stand-in for the SDK. test_ipu_sdk.py has the tests that need the real one."""

import sys

import pytest
import torch

from ipubench import load_config
from ipubench.backends.ipu.sdk import device_options
from ipubench.backends.schedule import learning_rate
from ipubench.launch.rank import RankInfo
from tests.support import TINY, workload

PIPELINE = (
    "--ipu_options.pipeline=[[encoder.encoders__1., 1], [decoder, 2]]",
    "--ipu_options.gradient_accumulation=5",
)


@pytest.fixture
def ipu(cli, tiny, sdk):
    return lambda *flags: cli("train", "--config", tiny, "--benchmark.backend=auto", *flags)


def test_losses_match_the_cpu_backends(ipu, sdk):
    flags = "--train_dataset.varied=true", "--ipu_options.num_replicas=2"
    result, on_cpu = ipu(*flags).json, ipu(*flags, "--benchmark.backend=cpu").json
    assert (result["backend"], result["loader"], result["path"]) == ("ipu", "poptorch", "plain")
    assert result["losses"] == pytest.approx(on_cpu["losses"], rel=1e-3)
    (executor,), (loader,) = sdk.executors, sdk.loaders
    config = load_config(TINY)
    assert executor.rates == [learning_rate(config.optimizer, config.scheduler, step) for step in range(6)]
    assert executor.destroyed and loader.terminated


def test_every_option_reaches_the_sdk(ipu, sdk):
    options = (
        "{num_replicas: 2, device_iterations: 3, num_io_tiles: 64, available_memory_proportion: [0.1, 0.2, 1],"
        " optimizer_state_offchip: true, replicated_tensor_sharding: true, executable_cache_dir: cache,"
        " enable_half_partials: false, enable_stochastic_rounding: false, enable_synthetic_data: true,"
        " profile_path: reports}"
    )
    with open("options.yaml", "w") as file:
        file.write(f"extends: tiny.yaml\nipu_options: {options}")
    result = ipu("--config=options.yaml", *PIPELINE, "--benchmark.steps=1", "--profile").json
    (executor,) = sdk.executors
    values = executor.options.values
    expected = {
        "replicationFactor": 2,
        "gradientAccumulation": 5,
        "deviceIterations": 3,
        "numIOTiles": 64,
        "setAvailableMemoryProportion": {"IPU0": 0.1, "IPU1": 0.2, "IPU2": 1.0},
        "enableExecutableCaching": "cache",
        "setPartialsType": torch.float,
        "enableStochasticRounding": False,
        "enableSyntheticData": True,
        "enableProfiling": "reports",
        "disableGradAccumulationTensorStreams": True,
        "scheduleNonWeightUpdateGradientConsumersEarly": True,
        "setPatterns": {"UpdateInplacePrioritiesForIpu": True},
    }
    assert {name: values[name] for name in expected} == expected
    assert (values["setOptimizerLocation"].on_chip, values["setOptimizerLocation"].sharded) == (False, True)
    assert executor.trace.ipus == [0, 1, 2]
    assert (result["samples"], result["losses"], result["no_effect"]) == (60, [], [])


def test_options_that_are_off_are_not_set(ipu, sdk):
    assert ipu().code == 0
    unset = {"numIOTiles", "enableExecutableCaching", "useIpuModel", "enableProfiling", "useOfflineIpuTarget"}
    assert not unset & set(sdk.executors[0].options.values)


@pytest.mark.skipif(torch.__version__ < "2.2", reason="the stand-in needs FLOAT16 on the CPU")
def test_float16_casts_the_model_and_the_accumulators(ipu, sdk):
    result = ipu("--train_dataset.dtype=FLOAT16").json
    (executor,) = sdk.executors
    assert result["compute_dtype"] == "FLOAT16" and executor.optimizer.accum_type == torch.float16
    assert {parameter.dtype for parameter in executor.model.parameters()} == {torch.float16}
    assert result["losses"][-1] < result["losses"][0]


def test_loader_modes_are_real_enums(ipu, sdk):
    ipu(
        "--train_iterator.async_options.sharing_strategy=Fork", "--train_iterator.async_options.buffer_size=5"
    )
    ipu("--train_iterator.async_mode=false")
    in_async, in_sync = (loader.async_settings for loader in sdk.loaders)
    assert in_async["sharing_strategy"] is sdk.SharingStrategy.Fork and in_async["buffer_size"] == 5
    assert in_sync is None


@pytest.mark.parametrize("dataset", ["WithText", "Broken"])
def test_a_failure_of_the_async_loader_is_explained(ipu, dataset):
    done = ipu(*workload(dataset), "--benchmark.mode=loader", "--benchmark.loader=poptorch")
    assert done.code == 5 and "--train_iterator.async_mode false" in done.err


def test_device_mode_copies_its_batch_out_of_the_async_buffer(ipu):
    assert len(ipu("--benchmark.mode=device").json["losses"]) == 5


def test_the_loader_the_simulator_and_compiling_work_without_an_ipu(ipu, sdk, monkeypatch):
    monkeypatch.setenv("STANDIN_IPUS", "0")
    done = ipu()
    assert done.json["backend"] != "ipu" and "PopTorch finds no IPU" in done.out
    assert ipu("--benchmark.backend=ipu").code == 2
    assert ipu("--benchmark.mode=loader", "--benchmark.loader=poptorch").json["loader"] == "poptorch"
    assert "says nothing about an IPU" in ipu("--ipu_options.use_ipu_model=true").out
    done = ipu("--compile-only")
    assert done.code == 0 and done.json["kind"] == "compile" and "throughput" not in done.out
    assert sdk.executors[-1].trace and not sdk.executors[-1].rates


def test_too_few_free_ipus_is_an_input_error(ipu, monkeypatch):
    monkeypatch.setenv("STANDIN_IPUS", "1")
    done = ipu(*PIPELINE)
    assert done.code == 2 and "no free IPU" in done.err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([*PIPELINE, "--ipu_options.gradient_accumulation=4"], "needs at least 5"),
        ([*PIPELINE, "--ipu_options.available_memory_proportion=[0.1, 0.2]"], "has 2 values"),
        ([*PIPELINE, "--ipu_options.num_replicas=32"], "64 at most"),
        ([*PIPELINE, "--ipu_options.pipeline=[[encoder.encoders__7, 1]]"], "encoder.encoders holds 0, 1"),
        ([*PIPELINE, "--ipu_options.pipeline=[[encoder.encoders, 1]]"], "never called"),
        ([*PIPELINE, "--ipu_options.pipeline=[[decoder, 1], [decoder., 2]]"], "named twice"),
        (["--ipu_options.num_io_tiles=33"], "even and from 32 to 192"),
        (["--compile-only", "--ipu_options.use_ipu_model=true"], "cannot both"),
    ],
)
def test_the_sdks_rules_are_checked_before_compiling(ipu, sdk, flags, cause):
    done = ipu(*flags)
    assert done.code == 2 and cause in done.err and not sdk.executors


@pytest.mark.parametrize("compile_only", [False, True])
def test_under_poprun_only_a_real_run_selects_a_device(sdk, monkeypatch, compile_only):
    for name, value in {"NUM_TOTAL_REPLICAS": 4, "NUM_LOCAL_REPLICAS": 2, "REPLICA_INDEX_OFFSET": 2}.items():
        monkeypatch.setenv(f"POPDIST_{name}", str(value))
    config = load_config({**TINY, "ipu_options": {"num_replicas": 2, "compile_only": compile_only}})
    rank = RankInfo("poprun", index=1, world_size=2, replicas=2)
    options = device_options(config.ipu_options, rank, trains=True, seed=0)
    assert (options.Distributed.processId, options.Distributed.numProcesses) == (1, 2)
    assert options.replication_factor == 2
    assert ("useOfflineIpuTarget" in options.values, "useIpuId" in options.values) == (
        compile_only,
        not compile_only,
    )


def test_compile_only_works_under_poprun(ipu, sdk, monkeypatch):
    for name, value in {"NUM_TOTAL_REPLICAS": 2, "NUM_LOCAL_REPLICAS": 2, "REPLICA_INDEX_OFFSET": 0}.items():
        monkeypatch.setenv(f"POPDIST_{name}", str(value))
    monkeypatch.setenv("STANDIN_IPUS", "0")
    done = ipu("--compile-only")
    assert done.code == 0 and done.json["kind"] == "compile", done.err
    assert sdk.executors[0].options.replication_factor == 2


def test_ipus_per_replica_must_match_the_pipeline(ipu, monkeypatch):
    for name, value in {"NUM_TOTAL_REPLICAS": 2, "NUM_LOCAL_REPLICAS": 2, "REPLICA_INDEX_OFFSET": 0}.items():
        monkeypatch.setenv(f"POPDIST_{name}", str(value))
    monkeypatch.setenv("POPDIST_NUM_IPUS_PER_REPLICA", "2")
    assert "--ipus-per-replica 2, but ipu_options.pipeline needs 3" in ipu(*PIPELINE).err
    monkeypatch.setenv("POPDIST_NUM_IPUS_PER_REPLICA", "4")
    assert ipu(*PIPELINE, "--benchmark.steps=1").json["samples"] == 20


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("raise ModuleNotFoundError(name='poptorch')", "install the poptorch wheel"),
        ("raise ModuleNotFoundError(name='pkg_resources')", "setuptools"),
        ("raise ImportError('Unable to import PopTorch, this can be caused by...')", "SDK is not enabled"),
        (
            "assert False, 'This version of PopTorch only works with torch==2.0.1'",
            "install the torch version",
        ),
    ],
)
def test_a_missing_or_broken_sdk_is_explained(cli, tiny, tmp_path, monkeypatch, source, advice):
    (tmp_path / "poptorch.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "poptorch", raising=False)
    for needs_it in ("--benchmark.backend=ipu", "--benchmark.loader=poptorch"):
        done = cli("train", "--config", tiny, needs_it)
        assert done.code == 2 and advice in done.err
    done = cli("train", "--config", tiny, "--benchmark.backend=auto")
    assert done.code == 0 and advice in done.out
