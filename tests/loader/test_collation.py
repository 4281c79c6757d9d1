from __future__ import annotations

import collections
import importlib.util
from typing import Mapping

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from ipubench.loader import DataLoader
from tests.loader.samples import WIDE, Numbered, every_mode, indices, start_script

Pair = collections.namedtuple("Pair", "left right")
SHAPES = st.sampled_from([(), (0,), (3,), (2, 1, 3), (WIDE,), (130, 257)])
DTYPES = st.sampled_from(
    [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.complex64]
)


def values(shape, index):
    return np.random.default_rng(index).integers(0, 100, shape)


# Each example is a function from an index to a sample, so that the samples of a batch are alike in form.
leaves = st.one_of(
    st.sampled_from([int, float, bool, str, np.float32, np.int16, lambda i: bytes([i, 1])]),
    st.builds(lambda shape, dtype: lambda i: torch.tensor(values(shape, i)).to(dtype), SHAPES, DTYPES),
    st.builds(
        lambda shape, dtype: lambda i: values(shape, i).astype(dtype), SHAPES, st.sampled_from("?Bifd")
    ),
    st.just(lambda i: torch.tensor(values((200, 100), i)).T),
    st.just(lambda i: torch.tensor(values(WIDE, i)).to(torch.float64 if i % 2 else torch.int32)),
)
CONTAINERS = [
    tuple,
    list,
    lambda fields: Pair(fields[0], fields[-1]),
    lambda fields: {f"key{n}": field for n, field in enumerate(fields)},
    lambda fields: collections.OrderedDict(enumerate(fields)),
]
makers = st.recursive(
    leaves,
    lambda inner: st.builds(
        lambda container, parts: lambda i: container([part(i) for part in parts]),
        st.sampled_from(CONTAINERS),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=6,
)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, torch.Tensor):
        assert (ours.dtype, ours.shape, ours.requires_grad) == (
            theirs.dtype,
            theirs.shape,
            theirs.requires_grad,
        )
        assert torch.equal(ours.to_dense(), theirs.to_dense())
    elif isinstance(theirs, np.ndarray):
        assert ours.dtype == theirs.dtype and np.array_equal(ours, theirs)
    elif isinstance(theirs, Mapping):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, (list, tuple)):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs):
            assert_same(*pair)
    else:
        assert ours == theirs


@pytest.mark.parametrize("workers", [0, 1])
@given(makers=st.lists(makers, min_size=1, max_size=3), size=st.integers(1, 4))
def test_default_collation_equals_torchs(workers, makers, size):
    """Each form fills two batches, so forms also change from one batch to the next."""
    samples = [make(i) for make in makers for i in range(2 * size)]
    expected = [default_collate(samples[start : start + size]) for start in range(0, len(samples), size)]
    loader = DataLoader(samples, size, num_workers=workers)
    for batch, want in zip(loader, expected):
        assert_same(batch, want)
    assert len(loader) == len(expected)


class Tagged(torch.Tensor):
    pass


def test_whatever_a_collate_fn_returns_survives_the_trip():
    image = torch.arange(2 * 3 * 64 * 64.0).reshape(2, 3, 64, 64)
    frozen = np.arange(WIDE)
    frozen.flags.writeable = False

    def awkward(_):
        stacked = default_collate([image, image])
        return {
            "channels_last": image.contiguous(memory_format=torch.channels_last),
            "views": [stacked, stacked[0], stacked[..., ::2], image[0, 0, 0, 5], image[0, 0, :1, 3]],
            "expanded": torch.ones(1).expand(WIDE),
            "conjugate": torch.full((WIDE,), 1 + 2j).conj(),
            "grad": torch.ones(WIDE, requires_grad=True),
            "sparse": torch.eye(3).to_sparse(),
            "subclass": image.as_subclass(Tagged),
            "arrays": [image.numpy(), np.asfortranarray(image.numpy()), frozen, np.array(["a", "b"])],
            "twice": [image, image],
            "text": "x" * 100_000,
        }

    for batch in list(DataLoader(range(3), num_workers=1, collate_fn=awkward)):
        assert_same(batch, awkward(None))
        assert batch["channels_last"].is_contiguous(memory_format=torch.channels_last)
        assert batch["twice"][0] is batch["twice"][1]


@every_mode
def test_default_collate_inside_a_collate_fn_stays_out_of_dev_shm(mode):
    assert list(
        DataLoader(Numbered(2), 2, collate_fn=lambda b: default_collate(b)[1].is_shared(), **mode)
    ) == [False]


@every_mode
def test_the_argument_then_the_datasets_own_then_the_default(mode):
    class Own(list):
        def collate_fn(self, samples):
            return sum(samples)

    assert list(DataLoader(Own(range(4)), 2, collate_fn=max, **mode)) == [1, 3]
    assert list(DataLoader(Own(range(4)), 2, **mode)) == [1, 5]
    assert list(DataLoader(Own(range(4)), 2, collate_batches=False, **mode)) == [[0, 1], [2, 3]]


@every_mode
def test_uncollated_samples_are_intact(mode):
    batches = list(DataLoader(Numbered(30), 4, collate_batches=False, **mode))
    assert indices(default_collate([sample for batch in batches for sample in batch])) == list(range(30))


@every_mode
def test_unequal_shapes_raise_as_in_torch(mode):
    with pytest.raises(RuntimeError, match=r"equal size.*samples \[0, 1\]"):
        list(DataLoader([torch.ones(WIDE), torch.ones(WIDE + 1)], 2, **mode))


def test_types_registered_with_torch_are_honoured(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, complex, lambda batch, **_: sum(batch))
    assert list(DataLoader([{"z": 1j}, {"z": 2j}], 2)) == [{"z": 3j}]


TENSORFLOW = """
import tensorflow as tf
from ipubench.loader import DataLoader

samples = [{"x": tf.fill([3], float(i)), "label": i, "name": str(i)} for i in range(5)]
for settings in {}, {"num_workers": 2, "worker_mode": "thread"}:
    batches = list(DataLoader(samples, 2, **settings))
    assert all(isinstance(batch[key], tf.Tensor) for batch in batches for key in ("x", "label"))
    assert [batch["x"].numpy()[:, 2].tolist() for batch in batches] == [[0, 1], [2, 3], [4]]
    assert batches[1]["label"].numpy().tolist() == [2, 3] and batches[1]["name"] == ["2", "3"]
assert type(next(iter(DataLoader([1, 2], 2)))).__module__ == "torch"
try:
    list(DataLoader(samples, 2, num_workers=1, timeout=30))
except TypeError as error:
    print(error)
"""


@pytest.mark.skipif(importlib.util.find_spec("tensorflow") is None, reason="needs tensorflow")
@pytest.mark.slow
def test_tensorflow_samples_collate_to_tensorflow_tensors():
    # In its own interpreter: TensorFlow's threads would endanger every later fork of this one.
    output, errors = start_script(TENSORFLOW).communicate(timeout=200)
    assert "worker_mode='thread'" in output, errors
