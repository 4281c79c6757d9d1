"""The kinds of value that a config key can hold, and the base of every section."""

from __future__ import annotations

import re
from typing import Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from typing_extensions import Annotated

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
        use_attribute_docstrings=True,
        protected_namespaces=(),
    )


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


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
_LARGEST = 2**31 - 1

Count = Annotated[int, Field(ge=1, le=_LARGEST), _number]
Natural = Annotated[int, Field(ge=0, le=_LARGEST), _number]
Seed = Annotated[int, Field(ge=0, lt=2**63), _number]
Positive = Annotated[float, Field(gt=0), _number]
NonNegative = Annotated[float, Field(ge=0), _number]
Share = Annotated[float, Field(ge=0, le=1), _number]
DropRate = Annotated[float, Field(ge=0, lt=1), _number]
Dtype = Annotated[Literal["FLOAT16", "FLOAT32"], BeforeValidator(_dtype)]
Reference = Annotated[str, AfterValidator(_reference)]
