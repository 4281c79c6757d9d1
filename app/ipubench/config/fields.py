"""The kinds of value that a config key can hold, and the base of every section."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, Optional, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from typing_extensions import Annotated

EXPONENT_NOTATION = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")
_DTYPE_SPELLINGS = {
    **dict.fromkeys(("float16", "fp16", "half"), "FLOAT16"),
    **dict.fromkeys(("float32", "fp32", "float"), "FLOAT32"),
}


class Section(BaseModel):
    """A frozen group of keys. The string under each field is its entry in the config reference."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_inf_nan="constants",
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )


@dataclass(frozen=True)
class Follows:
    """Annotates a key that takes the value of another key unless it is given."""

    key: str


class Mark(Enum):
    """Other annotations of a key."""

    UNUSED = "accepted so that existing config files load, but read by nothing"
    DATA_FILE = "a path that may be relative to the config file"


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _exponent_notation(value: Any) -> Any:
    """Let an integer be written as `1e3`. pydantic then accepts the float only if it is a whole number."""
    is_exponent = isinstance(value, str) and EXPONENT_NOTATION.fullmatch(value.strip())
    return float(value) if is_exponent else _not_bool(value)


def _dtype(value: Any) -> Any:
    return _DTYPE_SPELLINGS.get(str(value).lower(), value)


def _reference(value: str) -> str:
    if not re.fullmatch(r"[\w.]+:[\w.]+", value):
        raise ValueError("should be module:callable, such as my_package.data:make_dataset")
    return value


def listed(value: Any) -> Any:
    """Let one value stand for a list of one."""
    return value if isinstance(value, (list, tuple)) else [value]


_number = BeforeValidator(_not_bool)
_integer = BeforeValidator(_exponent_notation)
_T = TypeVar("_T")
_LARGEST = 2**31 - 1

Count = Annotated[int, Field(ge=1, le=_LARGEST), _integer]
Natural = Annotated[int, Field(ge=0, le=_LARGEST), _integer]
Seed = Annotated[int, Field(ge=0, lt=2**63), _integer]
Positive = Annotated[float, Field(gt=0), _number]
NonNegative = Annotated[float, Field(ge=0), _number]
Share = Annotated[float, Field(ge=0, le=1), _number]
DropRate = Annotated[float, Field(ge=0, lt=1), _number]
Dtype = Annotated[Literal["FLOAT16", "FLOAT32"], BeforeValidator(_dtype)]
Reference = Annotated[str, AfterValidator(_reference)]
DataFile = Annotated[Optional[str], Mark.DATA_FILE]
Unused = Annotated[_T, Mark.UNUSED]
