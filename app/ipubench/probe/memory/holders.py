"""Find the variables of the user's code, and how much memory each of them keeps alive."""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import inspect
import itertools
import linecache
import re
import sys
from collections import Counter, deque
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, Iterable, Iterator, NamedTuple

import torch

from ..profiling.findings import Place
from ..profiling.places import is_users, short_path
from ..whole_run.loops import syntax_tree

CONTAINERS = (list, tuple, dict, set, deque)
_CODE = (ModuleType, type, FunctionType, BuiltinFunctionType, MethodType, FrameType)
_CACHED_FUNCTION = type(functools.lru_cache(len))
_MOST_VARIABLES, _MOST_ITEMS_ENTERED, _MOST_SIZED = 40_000, 64, 300_000
_SAMPLED_ITEMS = 100
_TENSOR_BYTES, _NODE_BYTES = 400, 600
"""About what torch's C++ objects take."""
_ADDS = (
    r"{0}(\[.*\])?(\.(append|appendleft|add|extend|insert|update|setdefault)\(|\s*\+="
    r"|\s*=[^=].*(cat|stack|append).*{0}|\s*=\s*(.*[-+*] *{0}|{0} *[-+*]))|{0}\[.*\]\s*=[^=]"
)
_EMPTIES = r"{0}\.(clear|pop|popleft|popitem)\(|del .*{0}|{0}\s*=\s*\S*{0}\[-"


class Variable(NamedTuple):
    path: str
    """Such as `trainer.history`."""
    value: Any
    files: tuple[str, ...]
    """Where code that uses it is likely to be, nearest first."""
    frame: FrameType | None
    """The running function that has it, or the object that it belongs to."""
    owner: Any = None

    def place(self, pattern: str = _ADDS) -> Place:
        """The line that adds to it, or else the first that names it."""
        lines = self._lines(pattern) or self._lines("{0}")
        if not lines:
            return Place("")
        first = self.frame.f_code.co_firstlineno if self.frame else 0
        file, number = next((line for line in lines if line[1] >= first), lines[0])
        around = (
            node
            for node in ast.walk(syntax_tree(file))
            if isinstance(node, ast.FunctionDef) and node.lineno <= number <= (node.end_lineno or 0)
        )
        function = max(around, key=lambda node: node.lineno, default=None)
        name = function.name if function else linecache.getline(file, number).strip()[:60]
        return Place(name, short_path(file), number, True)

    @property
    def is_added_to(self) -> bool:
        return bool(self._lines(_ADDS))

    @property
    def is_in_forward(self) -> bool:
        return bool(self.frame and self.frame.f_code.co_name == "forward")

    @property
    def may_be_emptied(self) -> bool:
        assignments = set(self._lines(r"^[\w.,\s]*{0}[\w.,\s]*=[^=]")) - set(self._lines(_ADDS))
        return (
            len(assignments) > 1 or bool(self._lines(_EMPTIES)) or bool(getattr(self.value, "maxlen", None))
        )

    def _lines(self, pattern: str) -> list[tuple[str, int]]:
        _, is_attribute, name = re.sub(r"\[.*?\]", "", self.path).rpartition(".")
        start = r"\b" if is_attribute else r"(?<![.\w])"
        found = re.compile(pattern.format(rf"{start}{re.escape(name)}\b"))
        for file in self.files:
            texts = (text.partition("#")[0] for text in linecache.getlines(file))
            if lines := [(file, number) for number, text in enumerate(texts, 1) if found.search(text)]:
                return lines
        return []


def variables(frames: Iterable[FrameType], others: Iterable[tuple[str, Any]] = ()) -> Iterator[Variable]:
    """Those of these frames and of the user's modules, and what they lead to, each under its shortest name."""
    frames = list(frames)
    modules = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    modules = [module for module in modules if is_users(str(module.get("__file__") or ""))]
    files = tuple(
        dict.fromkeys([*(frame.f_code.co_filename for frame in frames), *(m["__file__"] for m in modules)])
    )
    files = tuple(filter(is_users, files))
    waiting = deque(Variable(name, value, files, None) for name, value in others)
    for frame in frames:
        own = (frame.f_code.co_filename, *files)
        waiting += (Variable(name, value, own, frame) for name, value in _locals_of(frame).items())
    for module in modules:
        waiting += (
            Variable(name, value, (module["__file__"], *files), None) for name, value in module.items()
        )
    seen: dict[int, Any] = {}
    while waiting and len(seen) < _MOST_VARIABLES:
        variable = waiting.popleft()
        is_plain = variable.value is None or type(variable.value) in (int, float, bool, str)
        if not (is_plain or id(variable.value) in seen or variable.path.startswith("__")):
            seen[id(variable.value)] = variable.value
            yield variable
            with contextlib.suppress(Exception):  # another thread has changed it, or its class is unusual
                waiting += list(_parts(variable))


def _locals_of(frame: FrameType) -> dict[str, Any]:
    values = dict(frame.f_locals)
    # Before Python 3.13 the frame keeps this copy of its variables, which would keep their tensors alive.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.version_info < (3, 13):
        snapshot = frame.f_locals
        for name, value in values.items():
            if issubclass(type(value), (torch.Tensor, *CONTAINERS)):
                snapshot.pop(name, None)
    return values


def _parts(variable: Variable) -> Iterator[Variable]:
    path, value, files, frame, _ = variable
    kind = type(value)
    if kind is _CACHED_FUNCTION:
        caches = (each for each in gc.get_referents(value) if type(each) is dict and each is not vars(value))
        if value.cache_info().maxsize is None:
            yield from (Variable(path, cache, files, None) for cache in caches)
    elif issubclass(kind, CONTAINERS):
        items = value.items() if issubclass(kind, dict) else enumerate(value)
        for key, item in items if len(value) <= _MOST_ITEMS_ENTERED and not issubclass(kind, set) else ():
            yield Variable(
                f"{path}[{key!r}]" if type(key) in (str, int) else f"{path}[...]", item, files, frame
            )
    elif kind is FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or ())
        for name, cell in cells if is_users(value.__code__.co_filename) else ():
            yield Variable(name, cell.cell_contents, (value.__code__.co_filename, *files), None)
    elif not issubclass(kind, (torch.Tensor, ModuleType)):
        module = sys.modules.get((value if issubclass(kind, type) else kind).__module__)
        file = str(getattr(module, "__file__", ""))
        attributes = object.__getattribute__(value, "__dict__") if not issubclass(kind, type) else vars(value)
        if is_users(file):
            files, frame = (file, *files), None
        elif issubclass(kind, type):
            return
        for name, item in {**attributes, **attributes.get("_modules", {})}.items():
            if not name.startswith("__") and name not in ("_modules", "_parameters"):
                yield Variable(f"{path}.{name}", item, files, frame, value)


def storage_of(tensor: torch.Tensor) -> Any:
    """None for a sparse, a distributed or a meta tensor, which has no memory of its own."""
    with contextlib.suppress(RuntimeError, NotImplementedError, ValueError):
        storage = tensor.untyped_storage()
        if storage.device.type != "meta" and storage.data_ptr():
            return storage
    return None


def model_state(models: Iterable[Any], optimizers: Iterable[Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that last from step to step, each with what it is."""
    optimizers = list(optimizers)
    trained = [weight for each in optimizers for group in each.param_groups for weight in group["params"]]
    for weight in itertools.chain(
        trained, *([*model.parameters(), *model.buffers()] for model in list(models))
    ):
        yield "weights", weight
        if weight.is_leaf and weight.grad is not None:
            yield "gradients", weight.grad
    for state in (state for each in optimizers for state in list(each.state.values())):
        for value in state.values() if isinstance(state, dict) else ():
            if isinstance(value, torch.Tensor):
                yield "optimizer state", value


class Sizer:
    """Adds up what objects keep alive, by kind. Whatever it has counted once, it does not count again."""

    def __init__(self, known: list[Variable], only_gpu: bool = False) -> None:
        """It begins with the state of the models and optimizers among these variables, which is in `state`."""
        self._only_gpu = only_gpu
        self._seen: dict[int, Any] = {}
        self._storages: set[int] = set()
        values = [variable.value for variable in known]
        models = [value for value in values if issubclass(type(value), torch.nn.Module)]
        layers = {id(layer) for model in models for layer in vars(model).get("_modules", {}).values()}
        optimizers = [value for value in values if issubclass(type(value), torch.optim.Optimizer)]
        self.state: Counter[str] = Counter()
        # A copy of the model that is kept in a list is not state.
        named = {id(variable.value) for variable in known if "[" not in variable.path}
        outermost = (
            model for model in models if id(model) in named - layers and "_parameters" in vars(model)
        )
        for what, tensor in model_state(outermost, optimizers):
            self.state[what] += self._storage_bytes(tensor)

    def of_items(self, container: Any, start: int = 0, end: int | None = None) -> Counter[str]:
        """Of those items of a container, from a sample of the last ones."""
        end = len(container) if end is None else end
        first = max(start, end - _SAMPLED_ITEMS)
        items = container.items() if isinstance(container, dict) else container
        sizes = self.of(itertools.islice(items, first, end))
        return Counter({kind: size * (end - start) // (end - first) for kind, size in sizes.items()})

    def of(self, objects: Iterable[Any]) -> Counter[str]:
        sizes: Counter[str] = Counter()
        waiting = list(objects)
        while waiting and len(self._seen) < _MOST_SIZED:
            each = waiting.pop()
            kind = type(each)
            if id(each) in self._seen or issubclass(kind, _CODE):
                continue
            self._seen[id(each)] = each
            if issubclass(kind, torch.Tensor):
                sizes["tensors"] += self._on_host(_TENSOR_BYTES) + self._storage_bytes(each)
                sizes["graphs"] += self.of_graph(each.grad_fn)
            elif kind.__module__ == "numpy" and hasattr(each, "base"):
                sizes["arrays"] += self._on_host(sys.getsizeof(each))
                waiting.append(each.base)
            elif kind.__module__.startswith("PIL.") and hasattr(each, "getbands"):
                sizes["arrays"] += self._on_host(4 * each.width * each.height)
            else:
                sizes["objects"] += self._on_host(sys.getsizeof(each, 0) + 8)
                waiting += gc.get_referents(each)
        return sizes

    def of_graph(self, root: Any, ends_at: str = "") -> int:
        """The nodes behind this one with the tensors that they have saved, up to those marked with that key."""
        size, waiting = 0, [root]
        while waiting and len(self._seen) < _MOST_SIZED:
            node = waiting.pop()
            if node is None or id(node) in self._seen or (ends_at and ends_at in node.metadata):
                continue
            self._seen[id(node)] = node
            waiting += (following for following, _ in node.next_functions)
            size += self._on_host(_NODE_BYTES) + sum(map(self._storage_bytes, _saved_by(node)))
        return size

    def _storage_bytes(self, tensor: torch.Tensor) -> int:
        storage = storage_of(tensor)
        if storage is None or storage.data_ptr() in self._storages:
            return 0
        self._storages.add(storage.data_ptr())
        return int(storage.nbytes()) if tensor.is_cuda else self._on_host(storage.nbytes())

    def _on_host(self, size: int) -> int:
        return 0 if self._only_gpu else size


def _saved_by(node: Any) -> Iterator[torch.Tensor]:
    for name in _saved_names(node.__class__):
        with contextlib.suppress(Exception):  # a backward pass has freed it
            saved = getattr(node, name)
            yield from (
                each for each in (saved if isinstance(saved, tuple) else [saved]) if torch.is_tensor(each)
            )


@functools.lru_cache(maxsize=None)
def _saved_names(kind: type) -> list[str]:
    names = dir(kind)
    return [name for name in names if name == "saved_tensors" or f"_raw{name}" in names]


def kind_of(sizes: Counter[str]) -> str:
    """What most of it is."""
    return max(sizes, key=sizes.__getitem__)
