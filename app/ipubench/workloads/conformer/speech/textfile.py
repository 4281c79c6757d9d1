"""Read a small text file that a config names, such as the dictionary."""

from __future__ import annotations

from ipubench.errors import InputError

_MAX_CHARACTERS = 2**25


def read_text(key: str, path: str, fix: str) -> str:
    """`key` is the config key that holds `path`, and `fix` is the advice that ends an error message."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{key} is {path}, which cannot be read ({error.strerror}); {fix}") from None
    except UnicodeError:
        raise InputError(f"{key} is {path}, which is not UTF-8 text; {fix}") from None
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{key} is {path}, which has over {_MAX_CHARACTERS:,} characters; {fix}")
    return text
