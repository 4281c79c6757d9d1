"""The whole config, and the rules that tie its keys together."""

from __future__ import annotations

from functools import reduce
from typing import Any, Iterator, Mapping

from pydantic import model_validator
from pydantic.fields import FieldInfo

from ipubench.config import data_keys, model_keys, run_keys
from ipubench.config.fields import Section

# A key on the left that is not given takes the value of the key on the right.
FOLLOWS = {
    "decoder.encoder_output_size": "encoder.output_size",
    "loss_fn.vocab_size": "decoder.vocab_size",
    "trainer.dtype": "train_dataset.dtype",
    "trainer.random_seed": "train_dataset.random_seed",
    "train_conf.fbank_conf.num_mel_bins": "encoder.input_size",
    "train_conf.filter_conf.max_length": "encoder.max_len",
    "train_conf.filter_conf.token_max_length": "decoder.max_len",
}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping from dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        is_section = isinstance(value, Mapping)
        flat.update(flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value})
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        reduce(lambda node, section: node.setdefault(section, {}), sections, tree)[name] = value
    return tree


class Config(Section):
    """A checked, frozen config. Attributes have the names of the YAML keys."""

    benchmark: run_keys.Benchmark = run_keys.Benchmark()
    workload: run_keys.Workload = run_keys.Workload()
    ipu_options: run_keys.IpuOptions = run_keys.IpuOptions()
    train_dataset: data_keys.TrainDataset = data_keys.TrainDataset()
    train_iterator: data_keys.TrainIterator = data_keys.TrainIterator()
    train_conf: data_keys.TrainConf = data_keys.TrainConf()
    normalizer: data_keys.Normalizer = data_keys.Normalizer()
    vocab: data_keys.Vocab = data_keys.Vocab()
    encoder: model_keys.Encoder = model_keys.Encoder()
    decoder: model_keys.Decoder = model_keys.Decoder()
    loss_fn: model_keys.LossFn = model_keys.LossFn()
    loss_weight: model_keys.LossWeight = model_keys.LossWeight()
    trainer: model_keys.Trainer = model_keys.Trainer()
    optimizer: model_keys.Optimizer = model_keys.Optimizer()
    scheduler: model_keys.Scheduler = model_keys.Scheduler()
    val_dataset: data_keys.Dataset = data_keys.Dataset()
    val_iterator: data_keys.Iterator = data_keys.Iterator()
    checkpoints: model_keys.Checkpoints = model_keys.Checkpoints()
    compute_cer: model_keys.ComputeCer = model_keys.ComputeCer()

    def to_dict(self) -> dict[str, Any]:
        """Every key with its value, as plain data."""
        return self.model_dump(mode="json")

    def value(self, key: str) -> Any:
        """The value of a dotted key."""
        return reduce(getattr, key.split("."), self)

    def given(self) -> dict[str, Any]:
        """The dotted keys that were set rather than left to their defaults."""
        return flatten(self.model_dump(mode="json", exclude_unset=True))

    def replace(self, values: Mapping[str, Any]) -> Config:
        """A checked copy with some dotted keys set anew."""
        return Config.model_validate(nest({**self.given(), **values}))

    @model_validator(mode="after")
    def _resolve(self) -> Config:
        given = self.given()
        for follower, leader in FOLLOWS.items():
            if follower not in given:
                _set_default(self, follower, self.value(leader))
        problems = list(self._disagreements())
        if problems:
            raise ValueError("\n".join(problems))
        return self

    def _disagreements(self) -> Iterator[str]:
        equal = ["decoder.encoder_output_size", "loss_fn.vocab_size"]
        if not self.train_dataset.use_generated_data:
            equal.append("train_conf.fbank_conf.num_mel_bins")
        for key in equal:
            if self.value(key) != self.value(FOLLOWS[key]):
                yield f"{self._say(key)} but {self._say(FOLLOWS[key])}; they must be equal"
        for key in ("encoder.attention_heads", "decoder.attention_heads"):
            if self.encoder.output_size % self.value(key):
                yield f"{self._say(key)}, which must divide the width, but {self._say('encoder.output_size')}"
        if self.encoder.cnn_module_kernel % 2 == 0:
            yield f"{self._say('encoder.cnn_module_kernel')}; it must be odd"
        if self.decoder.vocab_size < 3:
            yield f"{self._say('decoder.vocab_size')}; blank, sos/eos and one label need 3 or more"
        if not self.decoder.use_output_layer:
            yield "decoder.use_output_layer is false; the attention loss needs it to be true"

    def _say(self, key: str) -> str:
        return f"{key} is {self.value(key)}"


def _set_default(section: Section, key: str, value: Any) -> None:
    """Fill in a value so that the key still counts as not given. Sections are copied: defaults are shared."""
    name, _, rest = key.partition(".")
    if rest:
        section.__dict__[name] = getattr(section, name).model_copy()
        _set_default(getattr(section, name), rest, value)
    else:
        section.__dict__[name] = value


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = dict(_fields(Config))
SECTIONS = {key[:at] for key in KEYS for at, letter in enumerate(key) if letter == "."}
