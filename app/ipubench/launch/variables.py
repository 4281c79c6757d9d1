"""Reading the environment variables that launchers set."""

from __future__ import annotations

from typing import Mapping, Sequence

from ipubench.errors import InputError


def read_numbers(
    required: Sequence[str], optional: Sequence[str], variables: Mapping[str, str]
) -> dict[str, int]:
    """The variables that are set, as numbers. If any is set, all the `required` ones must be."""
    texts = {name: variables[name] for name in (*required, *optional) if variables.get(name)}
    missing = [name for name in required if name not in texts]
    if texts and missing:
        raise InputError(
            f"the launcher's variables are incomplete: {listed(texts)} without {', '.join(missing)}; "
            "set all of them, or none"
        )
    for name, text in texts.items():
        if not (text.isdecimal() and len(text) <= 18):
            raise InputError(f"{name} is {text[:40]!r}, but should be a whole number, 0 or more")
    return {name: int(text) for name, text in texts.items()}


def listed(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())
