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
_MOST_HELD_BYTES = 2**28
_COUNTED_EXACTLY = 5_000
_COUNTED_BYTES = 2**28
_SIZED_SHARDS = 1_000


def count_in_shards(listing: Listing, skip_unreadable: bool) -> int:
    """Exact for a small corpus; beyond that, estimated from the sizes of the files."""
    found = []
    sized = min(len(listing), _SIZED_SHARDS)
    for index in range(sized):
        try:
            found.append(listing.shard(index))
        except Unreadable:
            if not skip_unreadable:
                raise
    listed_bytes = sum(os.path.getsize(path) for path, _ in found) * len(listing) / sized
    count = read_bytes = 0
    for path, where in found:
        for _, offset in walk_shard(path, where):
            count += 1
            if count > _COUNTED_EXACTLY or read_bytes + offset > _COUNTED_BYTES:
                return max(count, round(count * listed_bytes / max(1, read_bytes + offset)))
        read_bytes += os.path.getsize(path)
    return max(1, round(count * len(listing) / sized))


class _WholeHeader(tarfile.TarInfo):
    """tarfile takes a damaged or missing header for the end of the archive, which would hide lost data."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


def walk_shard(path: str, where: str) -> Iterator[tuple[Utterance | Unreadable, int]]:
    """A shard's utterances and faults, front to back, each with the bytes of the file passed so far."""
    try:
        with open(path, "rb") as file, tarfile.open(fileobj=file, tarinfo=_WholeHeader) as archive:
            for entry in _pairs(archive, path, where, plain=archive.fileobj is file):
                yield entry, file.tell()
    except (OSError, EOFError, tarfile.TarError, zlib.error, lzma.LZMAError) as error:
        cause = str(error).splitlines()[0].rstrip(":")
        yield Unreadable(f"{where} is damaged, or is not a tar file: {cause}"), 0


def _pairs(archive: tarfile.TarFile, path: str, where: str, plain: bool) -> Iterator[Utterance | Unreadable]:
    # WeNet writes the halves of an utterance side by side, but `tar` writes them in any order.
    texts: dict[str, bytes] = {}
    sounds: dict[str, Utterance] = {}
    held, empty = 0, True
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        stem, suffix = os.path.splitext(member.name)
        suffix = suffix.lower()
        is_macos_metadata = os.path.basename(stem).startswith("._")
        if not member.isfile() or is_macos_metadata or suffix not in (".txt", *_AUDIO_SUFFIXES):
            continue
        empty = False
        if plain and suffix != ".txt":
            span = member.offset_data, member.size
            sounds[stem] = Utterance(f"{where}: {member.name}", "", path, member=span)
        else:
            held += member.size
            if held > _MOST_HELD_BYTES:
                raise InputError(
                    f"{where}: would have to hold over {_MOST_HELD_BYTES >> 20} MiB to reach {member.name}; "
                    "leave the shard uncompressed, with each .txt member beside its audio"
                )
            data = cast(IO[bytes], archive.extractfile(member)).read()
            if suffix == ".txt":
                texts[stem] = data
            else:
                sounds[stem] = Utterance(f"{where}: {member.name}", "", path, data=data)
        if stem in texts and stem in sounds:
            text, sound = texts.pop(stem), sounds.pop(stem)
            held -= len(text) + len(sound.data or b"")
            try:
                yield replace(sound, text=text.decode("utf-8-sig"))
            except UnicodeError:
                yield Unreadable(f"{where}: {stem}.txt is not UTF-8 text")
    for stem, sound in sounds.items():
        yield Unreadable(f"{sound.where} has no transcript, {stem}.txt", "unpaired")
    for stem in texts:
        yield Unreadable(f"{where}: {stem}.txt has no audio with the same stem", "unpaired")
    if empty:
        yield Unreadable(f"{where} holds no utterances")
