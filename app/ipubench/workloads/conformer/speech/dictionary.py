"""The dictionary, which turns a transcript into label ids."""

from __future__ import annotations

import re
from typing import Callable

from ipubench.errors import InputError
from ipubench.workloads.conformer.keys import ConformerConfig
from ipubench.workloads.conformer.speech.textfile import read_text
from ipubench.workloads.conformer.speech.tokenizer import WORD_START, WordPieces, split_characters

_UNKNOWN = "<unk>"
_SOS_EOS = "<sos/eos>"
# Such as <blank>, [NOISE] and {LAUGH}.
_SPECIAL = re.compile(r"<.+>|\[.+\]|\{.+\}")
# Only ASCII spaces separate the fields, because an ideographic or no-break space can be a token.
_LINE = re.compile(r"\s*(\S+)\s+(\d{1,10})\s*", re.ASCII)


class Dictionary:
    def __init__(self, config: ConformerConfig) -> None:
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
            raise InputError(f"The dictionary {path} has no {_UNKNOWN} for the tokens that it lacks")
        model = config.vocab.bpe_model
        ordinary = [token for token in ids if not _SPECIAL.fullmatch(token)]
        for token, label in ids.items():
            if label >= size:
                raise InputError(
                    f"{path}: {token} has id {label}; with {size} tokens, ids are 0 to {size - 1}"
                )
            if label == 0 and (len(token) == 1 or token == _UNKNOWN or (model and token in ordinary)):
                raise InputError(f"{path}: {token} has id 0, which is CTC's blank; give it to <blank>")
        self._ids = {token: label for token, label in ids.items() if label}
        self.unknown = ids[_UNKNOWN]
        self.sos_eos = ids.get(_SOS_EOS, size - 1)
        self.notes: list[str] = []
        self._split: Callable[[str], list[str]] = split_characters
        if model is not None:
            # WeNet upper-cases transcripts, which would make every word unknown to a lower-case dictionary.
            self._split = WordPieces(model, lower_case="".join(ordinary).islower())
        elif example := _word_piece_among(ordinary):
            self.notes.append(
                f"The dictionary has word pieces, such as {example}, but transcripts are split by character, "
                "so labels are too long and more utterances are filtered out. "
                "Set vocab.bpe_model to the dictionary's SentencePiece model."
            )
        if _SOS_EOS not in ids:
            self.notes.append(
                f"The dictionary has no {_SOS_EOS}, so its last id, {size - 1}, is used for both."
            )

    def labels(self, text: str) -> list[int]:
        return [self._ids.get(token, self.unknown) for token in self._split(text)]


def _word_piece_among(tokens: list[str]) -> str | None:
    """An example of a word piece, or None for a dictionary of characters with perhaps a few longer tokens."""
    longer = [token for token in tokens if len(token) > 1]
    word_starts = [token for token in longer if token.startswith(WORD_START)]
    if word_starts:
        return word_starts[len(word_starts) // 2]
    return longer[0] if 2 * len(longer) > len(tokens) else None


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
