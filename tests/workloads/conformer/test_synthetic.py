import time

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ipubench import GenerateDataset
from ipubench.workloads.conformer import costs


def config(workers=3, **data):
    return {
        "ipu_options": {"gradient_accumulation": 5, "num_replicas": 2, "device_iterations": 7},
        "train_iterator": {"batch_size": 4, "num_workers": workers},
        "train_dataset": {"random_seed": 11, "dtype": "FLOAT16", **data},
        "encoder": {"max_len": 100, "input_size": 8},
        "decoder": {"max_len": 30},
        "some_other_tool": {"key": 1},
    }


def test_length(monkeypatch):
    step = 5 * 2 * 7 * 4
    assert [len(GenerateDataset(config(workers))) for workers in (0, 1, 3)] == [2 * step, 2 * step, 6 * step]
    assert len(GenerateDataset({**config(1), "NumInstances": 8})) == 2 * step
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert len(GenerateDataset(config(1))) == 8 * step
    assert len(GenerateDataset({**config(1), "NumInstances": 8})) == 16 * step


def test_a_dict_inherits_from_the_config_that_it_extends():
    given = {"extends": "conformer_medium", "encoder": {"max_len": 300}}
    assert len(GenerateDataset(given)) == 9216 and len(GenerateDataset(given)[0][1]) == 300
    assert len(GenerateDataset({"extends": "train"})) == 16


def test_graphcores_file(graphcore):
    assert len(GenerateDataset(yaml.safe_load(graphcore.read_text()))) == 9216


@pytest.mark.parametrize(("name", "dtype"), [("FLOAT16", torch.float16), ("FLOAT32", torch.float32)])
def test_items_match_torchs_generator_without_touching_it(name, dtype):
    torch.manual_seed(11)
    expected = torch.randn(100, 8).to(dtype)
    state = torch.get_rng_state()
    dataset = GenerateDataset(config(dtype=name))
    key, features, frames, target_in, target_out, tokens = dataset[len(dataset) - 1]
    assert torch.equal(torch.get_rng_state(), state)
    assert (key, frames, tokens) == (0, 100, 30)
    assert features.dtype == dtype and torch.equal(features, expected)
    assert target_in.dtype == torch.int64 and target_in.tolist() == target_out.tolist() == [1] * 30
    for index in (len(dataset), -len(dataset) - 1):
        with pytest.raises(IndexError):
            dataset[index]


@given(st.integers(0, 2**40), st.integers(0, 500))
def test_varied_samples_depend_on_seed_and_index_and_can_be_aligned(seed, index):
    one, other = (GenerateDataset(config(workers, varied=True, random_seed=seed)) for workers in (1, 2))
    _, features, frames, target_in, target_out, tokens = one[index]
    assert torch.equal(features, other[index][1]) and torch.equal(target_out, other[index][4])
    assert not torch.equal(features, one[index + 1][1])
    assert features[frames - 1].any() and not features[frames:].any()
    assert target_in[0] == target_out[tokens - 1] == 4232
    assert torch.equal(target_in[1:tokens], target_out[: tokens - 1]) and target_out[:tokens].all()
    assert 2 * (tokens - 1) - 1 <= costs.subsampled(frames)


def test_varied_lengths_differ():
    samples = [GenerateDataset(config(varied=True))[index] for index in range(20)]
    assert len({sample[2] for sample in samples}) > 5 and len({sample[5] for sample in samples}) > 2


def test_a_sample_costs_processor_time():
    dataset, start = GenerateDataset(config(sample_cost_ms=20)), time.process_time()
    assert dataset[0][2] == 100 and time.process_time() - start >= 0.02
