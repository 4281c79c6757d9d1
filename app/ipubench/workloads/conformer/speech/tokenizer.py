"""Split a transcript into tokens as WeNet does: by character, or into word pieces with SentencePiece."""

from __future__ import annotations

import re

from ipubench.errors import InputError

WORD_START = "\u2581"
"""Stands for a space, in WeNet's dictionaries and in SentencePiece."""

# One CJK unified ideograph, or a run of other characters.
_SEGMENT = re.compile("([\u4e00-\u9fff])|([^\u4e00-\u9fff]+)")
# A model of 250,000 pieces takes about 5 MiB.
_MAX_MODEL_BYTES = 2**26


def split_characters(text: str) -> list[str]:
    return list(text.strip().replace(" ", WORD_START))


class WordPieces:
    """Each Chinese character is a token, and the text between them goes through the SentencePiece model."""

    def __init__(self, path: str, lower_case: bool) -> None:
        import sentencepiece  # only runs with vocab.bpe_model need it

        self._lower_case = lower_case
        self._model = sentencepiece.SentencePieceProcessor()
        problem = f"vocab.bpe_model is {path}, which"
        fix = "it should be the .model file that SentencePiece's trainer wrote, or null to split by character"
        try:
            with open(path, "rb") as file:
                serialized = file.read(_MAX_MODEL_BYTES + 1)
        except OSError as error:
            raise InputError(f"{problem} cannot be read ({error.strerror}); {fix}") from None
        if len(serialized) > _MAX_MODEL_BYTES:
            raise InputError(f"{problem} is over {_MAX_MODEL_BYTES >> 20} MiB; {fix}")
        try:
            self._model.LoadFromSerializedProto(serialized)
        except (RuntimeError, ValueError):
            raise InputError(f"{problem} is damaged or is not a SentencePiece model; {fix}") from None

    def __call__(self, text: str) -> list[str]:
        # JSON can hold a lone surrogate, which SentencePiece refuses.
        text = text.strip().encode(errors="replace").decode()
        tokens = []
        for ideograph, other in _SEGMENT.findall(text.lower() if self._lower_case else text.upper()):
            if ideograph:
                tokens.append(ideograph)
            elif other.strip():
                tokens += self._model.encode(other, out_type=str)
        return tokens
