"""A config from a file, the files that it extends, and overrides."""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Mapping, Union

from ipubench.config.document import Setting, read_file, read_override
from ipubench.config.dotted import flatten, is_param, normal_key, overlaid
from ipubench.config.fields import Mark
from ipubench.config.problems import check_is_config
from ipubench.config.schema import Config
from ipubench.errors import InputError

MAX_FILES = 32
Source = Union[str, "os.PathLike[str]", Mapping[str, Any]]
"""A file, the name of a bundled config, or a dict of sections."""


def read_settings(
    schema: type[Config], source: Source, overrides: Mapping[str, Any] | None = None
) -> dict[str, Setting]:
    """A config's settings, not yet checked. `overrides` maps dotted keys to values."""
    if isinstance(source, Mapping):
        own = {key: Setting(value, "config") for key, value in flatten(source).items()}
        settings = _with_base(schema, own, [])
    else:
        settings = _read(schema, find_config(source), [])
    for key, value in flatten(overrides or {}).items():
        settings = _applied(settings, _override(schema, key, value))
    for key in schema.marked(Mark.DATA_FILE):
        if key in settings:
            settings[key] = _located(settings[key])
    return settings


def find_config(name: str | os.PathLike[str], folder: Path = Path()) -> Path:
    path = folder / os.path.expanduser(name)
    if os.path.exists(path):
        return path
    bundled = {file.stem: file for file in sorted(bundled_folder().glob("*.yaml"))}
    for stem, file in bundled.items():
        if str(name) in (stem, file.name):
            return file
    raise InputError(f"the config {path} does not exist; the bundled ones are {', '.join(bundled)}")


def bundled_folder() -> Path:
    package = Path(__file__).resolve().parents[1]
    # A wheel carries the configs inside the package; a checkout has them beside app/.
    return (package / "bundled" if (package / "bundled").is_dir() else package.parents[1]) / "configs"


def config_files(name: str | os.PathLike[str]) -> list[Path]:
    """A config's file and those that it extends, as far as they can be read."""
    files = [find_config(name)]
    with contextlib.suppress(InputError):
        # Only a regular file can be read twice; a pipe would be used up.
        while (
            len(files) < MAX_FILES and files[-1].is_file() and (base := read_file(files[-1]).get("extends"))
        ):
            files.append(find_config(str(base.value), files[-1].parent))
    return files


def as_text(value: Any) -> str:
    """A value as an override on the command line."""
    return value if isinstance(value, str) else json.dumps(value)


def _read(schema: type[Config], path: Path, chain: list[Path]) -> dict[str, Setting]:
    if path.resolve() in [earlier.resolve() for earlier in chain]:
        raise InputError(f"extends goes in a circle: {' -> '.join(map(str, [*chain, path]))}")
    if len(chain) == MAX_FILES:
        raise InputError(f"{chain[0]}: extends chains over {MAX_FILES} files, the limit")
    own = read_file(path)
    check_is_config(schema, str(path), own)
    return _with_base(schema, own, [*chain, path])


def _with_base(schema: type[Config], own: dict[str, Setting], chain: list[Path]) -> dict[str, Setting]:
    base = own.pop("extends", None)
    if base is None or base.value is None:
        return own
    if not isinstance(base.value, str):
        raise InputError(f"{base.origin}: extends is {base.value}, but should name one config")
    try:
        path = find_config(base.value, base.folder or Path())
    except InputError as error:
        raise InputError(f"{base.origin}: extends: {error}") from None
    return _applied(_read(schema, path, chain), own)


def _override(schema: type[Config], key: str, value: Any) -> dict[str, Setting]:
    key = normal_key(key)
    is_list = key in schema.all_keys() and isinstance(schema.all_keys()[key].default, tuple)
    is_structured = is_list or key in schema.all_sections()
    if isinstance(value, str) and (is_structured or (value and is_param(f"{key}."))):
        return read_override(key, value)
    return {key: Setting(None if value in ("null", "~") else value, "command line")}


def _applied(settings: Mapping[str, Setting], changes: Mapping[str, Setting]) -> dict[str, Setting]:
    """Override keys. The YAML aliases of a key change with it, as they would if the file were edited."""
    aliases = {
        key: replace(changes[setting.alias_of], alias_of=setting.alias_of)
        for key, setting in settings.items()
        if setting.alias_of and setting.alias_of in changes
    }
    return overlaid({**settings, **aliases}, changes)


def _located(setting: Setting) -> Setting:
    """A data file is looked for from the working directory, then from the config that names it."""
    if not isinstance(setting.value, str):
        return setting
    path = os.path.expanduser(setting.value)
    if setting.folder and not os.path.exists(path) and os.path.exists(setting.folder / path):
        path = str((setting.folder / path).resolve())
    return replace(setting, value=path)
