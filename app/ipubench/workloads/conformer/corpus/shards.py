"""Tar files of audio and transcripts, which are streamed and never unpacked."""

from __future__ import annotations

import lzma
import os
import tarfile
import zlib
from dataclasses import replace
from typing import IO, Any, Iterator, cast

from ipubench.errors import InputError
from ipubench.workloads.conformer.corpus.listing import Listing
from ipubench.workloads.conformer.corpus.utterance import Unreadable, Utterance

_AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3")
_MAX_BUFFERED_BYTES = 2**28
_MAX_COUNTED_UTTERANCES = 5_000
_MAX_COUNTED_BYTES = 2**28
_MAX_MEASURED_SHARDS = 1_000


def count_utterances(listing: Listing) -> int:
    """The utterances listed, before filtering. For many shards, this is estimated from the files' sizes."""
    if not listing.sharded:
        return len(listing)
    shards = []
    measured_shards = min(len(listing), _MAX_MEASURED_SHARDS)
    for index in range(measured_shards):
        try:
            shards.append(listing.shard(index))
        except Unreadable:
            if not listing.skip_unreadable:
                raise
    listed_bytes = sum(os.path.getsize(path) for path, _ in shards) * len(listing) / measured_shards
    count = read_bytes = 0
    for path, where in shards:
        for _, offset in read_shard(path, where):
            count += 1
            if count > _MAX_COUNTED_UTTERANCES or read_bytes + offset > _MAX_COUNTED_BYTES:
                return max(count, round(count * listed_bytes / max(1, read_bytes + offset)))
        read_bytes += os.path.getsize(path)
    return max(1, round(count * len(listing) / measured_shards))


class _StrictTarInfo(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive, which would hide lost data."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


def read_shard(path: str, where: str) -> Iterator[tuple[Utterance | Unreadable, int]]:
    """Yield a shard's utterances and errors in order, each with the number of bytes read so far."""
    try:
        with open(path, "rb") as file, tarfile.open(fileobj=file, tarinfo=_StrictTarInfo) as archive:
            for entry in _pairs(archive, path, where, uncompressed=archive.fileobj is file):
                yield entry, file.tell()
    except (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        yield Unreadable(f"{where} is damaged, or is not a tar file: {cause}"), 0


def _pairs(
    archive: tarfile.TarFile, path: str, where: str, uncompressed: bool
) -> Iterator[Utterance | Unreadable]:
    # WeNet writes an utterance's audio and transcript next to each other, but `tar` writes them in any order.
    texts: dict[str, bytes] = {}
    audio_members: dict[str, Utterance] = {}
    buffered_bytes, empty = 0, True
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        stem, suffix = os.path.splitext(member.name)
        suffix = suffix.lower()
        is_macos_metadata = os.path.basename(stem).startswith("._")
        if not member.isfile() or is_macos_metadata or suffix not in (".txt", *_AUDIO_SUFFIXES):
            continue
        empty = False
        if uncompressed and suffix != ".txt":
            span = member.offset_data, member.size
            audio_members[stem] = Utterance(f"{where}: {member.name}", "", path, member=span)
        else:
            buffered_bytes += member.size
            if buffered_bytes > _MAX_BUFFERED_BYTES:
                raise InputError(
                    f"{where}: would have to buffer over {_MAX_BUFFERED_BYTES >> 20} MiB to reach {member.name}; "
                    "leave the shard uncompressed, with each .txt member beside its audio"
                )
            data = cast(IO[bytes], archive.extractfile(member)).read()
            if suffix == ".txt":
                texts[stem] = data
            else:
                audio_members[stem] = Utterance(f"{where}: {member.name}", "", path, data=data)
        if stem in texts and stem in audio_members:
            text, audio = texts.pop(stem), audio_members.pop(stem)
            buffered_bytes -= len(text) + len(audio.data or b"")
            try:
                yield replace(audio, text=text.decode("utf-8-sig"))
            except UnicodeError:
                yield Unreadable(f"{where}: {stem}.txt is not UTF-8 text")
    for stem, audio in audio_members.items():
        yield Unreadable(f"{audio.where} has no transcript, {stem}.txt", "unpaired")
    for stem in texts:
        yield Unreadable(f"{where}: {stem}.txt has no audio with the same stem", "unpaired")
    if empty:
        yield Unreadable(f"{where} holds no utterances")
