"""The small text files that a config names."""

from __future__ import annotations

from ipubench.errors import InputError

_MOST_CHARACTERS = 2**25


def read_text(key: str, path: str, fix: str) -> str:
    """The text of the file under a config key; `fix` ends the message if there is none."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{key} is {path}, which cannot be read ({error.strerror}); {fix}") from None
    except UnicodeError:
        raise InputError(f"{key} is {path}, which is not UTF-8 text; {fix}") from None
    if len(text) > _MOST_CHARACTERS:
        raise InputError(f"{key} is {path}, which has over {_MOST_CHARACTERS:,} characters; {fix}")
    return text
