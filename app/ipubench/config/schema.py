"""The sections that every config has, and how the schemas of several workloads combine into one."""

from __future__ import annotations

from functools import lru_cache, reduce
from typing import Any, Iterator, Mapping, Sequence

from pydantic import create_model, model_validator
from pydantic.fields import FieldInfo
from typing_extensions import Self

from ipubench.config import data_keys, run_keys, training_keys
from ipubench.config.dotted import PARAMS, flatten, is_param, nest, overlaid
from ipubench.config.fields import Follows, Mark, Section


class Config(Section):
    """A checked, frozen config. Attributes have the names of the YAML keys.

    A workload subclasses this to add sections, or to add keys to a section by subclassing that too.
    """

    benchmark: run_keys.Benchmark = run_keys.Benchmark()
    workload: run_keys.WorkloadKeys = run_keys.WorkloadKeys()
    ipu_options: run_keys.IpuOptions = run_keys.IpuOptions()
    train_dataset: data_keys.Dataset = data_keys.Dataset()
    train_iterator: data_keys.TrainIterator = data_keys.TrainIterator()
    trainer: training_keys.Trainer = training_keys.Trainer()
    optimizer: training_keys.Optimizer = training_keys.Optimizer()
    scheduler: training_keys.Scheduler = training_keys.Scheduler()

    @classmethod
    @lru_cache(maxsize=None)
    def all_keys(cls) -> Mapping[str, FieldInfo]:
        """Every dotted key of this schema."""
        return dict(_fields(cls))

    @classmethod
    @lru_cache(maxsize=None)
    def all_sections(cls) -> frozenset[str]:
        """The dotted name of every section, at any depth."""
        return frozenset(key[:at] for key in cls.all_keys() for at, letter in enumerate(key) if letter == ".")

    @classmethod
    @lru_cache(maxsize=None)
    def marked(cls, mark: Mark) -> Sequence[str]:
        """The keys that carry this mark, or whose top-level section does."""
        return [
            key
            for key, field in cls.all_keys().items()
            if mark in (*field.metadata, *cls.model_fields[key.partition(".")[0]].metadata)
        ]

    @classmethod
    def retired_keys(cls) -> dict[str, str]:
        """Keys that older config files have, each with the key that replaced it."""
        return {}

    @property
    def optimizer_in_use(self) -> training_keys.Optimizer | None:
        """None in inference."""
        return self.optimizer if self.benchmark.trains else None

    def to_dict(self) -> dict[str, Any]:
        """Every key with its value, as plain data."""
        return self.model_dump(mode="json")

    def value(self, key: str) -> Any:
        """The value of a dotted key."""
        if is_param(key):
            return flatten(self.workload.params, PARAMS).get(key)
        return reduce(getattr, key.split("."), self)

    def quote(self, key: str) -> str:
        """A key and its value, for a message."""
        return f"{key} is {self.value(key)}"

    def given(self) -> dict[str, Any]:
        """The dotted keys that were set rather than left to their defaults."""
        return flatten(self.model_dump(mode="json", exclude_unset=True))

    def replace(self, values: Mapping[str, Any]) -> Self:
        """A checked copy in which some dotted keys have new values."""
        return self.model_validate(nest(overlaid(self.given(), values)))

    @model_validator(mode="after")
    def _fill_in_derived_keys(self) -> Self:
        given = self.given()
        for key, field in self.all_keys().items():
            for annotation in field.metadata:
                if isinstance(annotation, Follows) and key not in given:
                    _set_default(self, key, self.value(annotation.key))
        if not self.benchmark.trains:
            _set_default(self, "ipu_options.gradient_accumulation", 1)
        return self


def combine(schemas: Sequence[type[Config]]) -> type[Config]:
    """One schema with the sections and keys of all these. It is a subclass of each."""
    shared: dict[str, Any] = {}
    for name in Config.model_fields:
        parts = _most_derived([type(schema.model_fields[name].default) for schema in schemas])
        section = create_model(parts[0].__name__, __base__=parts) if len(parts) > 1 else parts[0]
        shared[name] = (section, section())
    combined: type[Config] = create_model("Config", __base__=_most_derived(schemas), **shared)
    return combined


def _most_derived(classes: Sequence[type[Any]]) -> tuple[type[Any], ...]:
    """The classes that no other extends, in reverse, since pydantic lists the last base's fields first."""
    unique = list(dict.fromkeys(classes))[::-1]
    return tuple(base for base in unique if not any(base in other.__mro__[1:] for other in unique))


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
