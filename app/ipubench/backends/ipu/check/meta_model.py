"""Models whose weights are on torch's meta device, where a tensor has a shape and a type but no storage."""

from __future__ import annotations

import copy
import math
import warnings
from dataclasses import dataclass
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ipubench.backends.batches import tensors_in
from ipubench.errors import InputError
from ipubench.host.memory import free_bytes

# An uninitialised tensor of more values than this is taken to be a weight, and is not even reserved.
_MAX_RESERVED_VALUES = 2**24
# Far more than 64 IPUs are ever given, and reached in a few seconds.
_MAX_PARAMETERS = 20_000


def build_without_weights(build: Callable[[], nn.Module]) -> nn.Module:
    """Only the parameters lose their storage. Buffers and plain tensors keep the values that a model may read."""
    replaced: Any = WeakIdKeyDictionary()
    sizes: list[int] = []
    too_many = InputError(
        f"the model has over {_MAX_PARAMETERS:,} parameter tensors, the limit; use fewer layers"
    )

    def without_storage(_module: nn.Module, _name: str, parameter: Any) -> Any:
        if type(parameter) is not nn.Parameter:
            return None
        # A parameter that is registered twice must stay one parameter.
        if parameter not in replaced:
            sizes.append(parameter.numel() * parameter.element_size())
            if len(sizes) > _MAX_PARAMETERS:
                raise too_many
            replaced[parameter] = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
        return None if parameter.is_meta else replaced[parameter]

    hook = nn.modules.module.register_module_parameter_registration_hook(without_storage)
    try:
        with hook, _LargeTensorsOnMeta(), warnings.catch_warnings():
            # Loading a checkpoint into parameters without storage warns about each of them.
            warnings.simplefilter("ignore")
            return build()
    except Exception as error:
        if len(sizes) > _MAX_PARAMETERS:
            raise too_many from None
        if sum(sizes) > free_bytes():
            raise InputError(
                f"the model is too large for this host, and cannot be built without storage: {error}"
            ) from error
    # Its constructor reads the values of parameters. If it is simply broken, this raises that error.
    return build()


class _LargeTensorsOnMeta(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty and args:
            shape = args[0] if isinstance(args[0], Sequence) else args
            if math.prod(shape) > _MAX_RESERVED_VALUES:
                kwargs = {**kwargs, "device": "meta"}
        return func(*args, **kwargs)


@dataclass(frozen=True)
class MetaModel:
    """A copy of a model, with its parameters and buffers on the meta device, which stands for the IPU."""

    module: nn.Module
    dtype: torch.dtype
    pairs: Sequence[tuple[Tensor, Tensor]]
    """Each parameter and buffer of the original, with its copy."""

    @classmethod
    def of(cls, model: nn.Module, dtype: torch.dtype) -> MetaModel:
        """The original is not touched, so whatever `forward` caches or counts stays in the copy."""
        pairs = [(tensor, _on_meta(tensor, dtype)) for tensor in (*model.parameters(), *model.buffers())]
        # deepcopy refuses a tensor that has a gradient function, as weight_norm leaves one.
        attributes = tensors_in([list(vars(module).values()) for module in model.modules()])
        memo = {id(tensor): tensor.detach() for tensor in attributes if not tensor.is_leaf}
        memo.update((id(original), copied) for original, copied in pairs)
        return cls(copy.deepcopy(model, memo), dtype, pairs)


def _on_meta(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    copied = torch.empty(tensor.shape, dtype=dtype, device="meta")
    return nn.Parameter(copied, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copied
