"""The user's own code: finding it, calling it, and pointing at it when it fails."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import sys
import sysconfig
import traceback
from pathlib import Path
from typing import Any, Iterator

from ipubench.config import Config
from ipubench.errors import InputError, RunError

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)\n(?:    .*\n)*')
_LIBRARIES = (
    str(Path(__file__).parents[2]),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    "<",
)


def build(config: Config, key: str) -> Any:
    """Call the `module:callable` that `key` names, with the config as a dict."""
    factory = find(config, key)
    with blamed(config, f"{key}: {config.value(key)}(config)"):
        return factory(config.to_dict())


@contextlib.contextmanager
def blamed(config: Config, call: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(f"{call} failed: {describe(error, config)}") from None


def find(config: Config, key: str) -> Any:
    reference = config.value(key)
    module_name, _, name = reference.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise InputError(
                f"{key} is {reference}, but there is no module {module_name} in {os.getcwd()} or on the "
                "Python path; name it as `import` would, without .py"
            ) from None
        raise InputError(f"{key}: importing {module_name} failed: {describe(error, config)}") from None
    factory: Any = module
    for part in name.split("."):
        factory = getattr(factory, part, None)
    if not callable(factory):
        own = [
            found for found, value in vars(module).items() if getattr(value, "__module__", "") == module_name
        ]
        raise InputError(
            f"{key} is {reference}, but {getattr(module, '__file__', module_name)} has no callable {name}; "
            f"it defines {', '.join(own) or 'none'}"
        )
    return factory


def describe(error: BaseException, config: Config) -> str:
    """An exception without its traceback, but with the last line of the user's code that it passed through.

    The traceback is read as text, because that is the form in which loaders bring one from a worker.
    """
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg}\n  at {error.filename}, line {error.lineno}"
    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    own_modules = [
        config.value(key).partition(":")[0]
        for key in ("workload.dataset", "workload.model")
        if config.value(key)
    ]
    own_files = {getattr(sys.modules.get(name), "__file__", None) for name in own_modules}
    own = [
        frame
        for frame in _FRAME.finditer(text)
        if own_modules and (frame[1] in own_files or not frame[1].startswith(_LIBRARIES))
    ]
    *wrapper, what = _FRAME.split(f"{error}\n")
    what = re.sub(r"^ipubench\.errors\.\w+: ", "", what.strip())
    if isinstance(error, (InputError, RunError)):
        return what
    if not wrapper:
        what = f"{type(error).__name__}: {what}"
    return f"{what}\n  at {own[-1][1]}, line {own[-1][2]}, in {own[-1][3]}" if own else what
