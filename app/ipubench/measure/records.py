"""What every stored record shares: a kind, a version, and being written whole or not at all."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import uuid
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from ipubench.errors import InputError, RunError

SCHEMA_VERSION = 1
MAX_BYTES = 256 * 2**20


class Part(BaseModel):
    """Unknown fields are let through, so that a release can add some without a new version."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Record(Part):
    schema_version: int = SCHEMA_VERSION
    kind: str

    def to_json(self) -> str:
        return json.dumps(self.model_dump(mode="json"), indent=1) + "\n"


R = TypeVar("R", bound=Record)


class OtherKind(InputError):
    """A sound record, but not of a kind that was asked for."""


def read_records(name: str, *kinds: type[R]) -> dict[Path, R]:
    """From a file; or those of the right kinds among a folder's JSON files, or what a pattern matches."""
    path = Path(name)
    if path.exists() and not path.is_dir():
        return {path: read_record(path, *kinds)}
    records = {}
    for file in sorted(path.glob("*.json") if path.is_dir() else map(Path, glob.glob(name))):
        with contextlib.suppress(OtherKind):
            records[file] = read_record(file, *kinds)
    if not records:
        raise InputError(f"{name} holds no results" if path.is_dir() else f"{name} does not exist")
    return records


def read_record(path: Path, *kinds: type[R]) -> R:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES // 2**20} MiB, the size limit for a result")
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is cut off or is not JSON: {error}") from None
    if not isinstance(data, dict) or "schema_version" not in data:
        raise InputError(f"{path} is not an ipubench result: it has no schema_version")
    if str(data["schema_version"]) != str(SCHEMA_VERSION):
        raise InputError(
            f"{path} has schema_version {data['schema_version']!r}, and this release reads {SCHEMA_VERSION}; "
            "upgrade ipubench"
        )
    known = {kind.model_fields["kind"].default: kind for kind in kinds}
    if str(data.get("kind")) not in known:
        raise OtherKind(f"{path} is of kind {data.get('kind')!r}, but should be {' or '.join(known)}")
    try:
        return known[data["kind"]].model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def write_whole(path: Path, text: str) -> None:
    """Replace a file in one move, so that an interruption leaves the earlier one."""
    content = text.encode(errors="backslashreplace")
    target = path.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # a pipe or a device must not be replaced
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
