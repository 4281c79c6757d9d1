"""The dictionary, which turns a transcript into labels, one for each character."""

from __future__ import annotations

import re

from ipubench.config import Config
from ipubench.errors import InputError
from ipubench.workloads.conformer.speech.textfile import read_text

_UNKNOWN = "<unk>"
_SPACE = "\u2581"
# ASCII, because an ideographic or no-break space can be a token.
_LINE = re.compile(r"\s*(\S+)\s+(\d{1,10})\s*", re.ASCII)


class Dictionary:
    def __init__(self, config: Config) -> None:
        path, size = config.vocab.vocab_path, config.decoder.vocab_size
        fix = "real speech needs a dictionary of `token id` lines"
        if path is None:
            raise InputError(f"vocab.vocab_path is not set; {fix}")
        ids = _parse(read_text("vocab.vocab_path", path, fix), path)
        if not ids:
            raise InputError(f"The dictionary {path} is empty; {fix}")
        if len(ids) != size:
            raise InputError(
                f"The dictionary {path} has {len(ids)} tokens but decoder.vocab_size is {size}; "
                f"pass --decoder.vocab_size {len(ids)}"
            )
        if _UNKNOWN not in ids:
            raise InputError(f"The dictionary {path} has no {_UNKNOWN} for the characters that it lacks")
        for token, label in ids.items():
            if label >= size:
                raise InputError(
                    f"{path}: {token} has id {label}; with {size} tokens, ids are 0 to {size - 1}"
                )
            if label == 0 and (len(token) == 1 or token == _UNKNOWN):
                raise InputError(f"{path}: {token} has id 0, which is CTC's blank; give it to <blank>")
        self._unknown = ids[_UNKNOWN]
        self._ids = {token: label for token, label in ids.items() if len(token) == 1}

    def labels(self, text: str) -> list[int]:
        return [self._ids.get(character, self._unknown) for character in text.strip().replace(" ", _SPACE)]


def _parse(text: str, path: str) -> dict[str, int]:
    ids: dict[str, int] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        if not (match := _LINE.fullmatch(line)):
            raise InputError(f"{path}, line {number}: should be a token and its id, not {line[:60]!r}")
        if match[1] in ids:
            raise InputError(f"{path}, line {number}: {match[1]} is listed twice")
        ids[match[1]] = int(match[2])
    return ids
