"""`torch.cuda.FloatTensor` and its like. The classes stay, since Dynamo knows them."""

from typing import Any

import torch

from torch_pjrt._base import _C
from torch_pjrt._base.patching import around

_TensorType: Any = type(torch.FloatTensor)
_is_instance = _TensorType.__instancecheck__


def _is_for_device(kind: Any) -> bool:
    return isinstance(kind, _TensorType) and kind.is_cuda


def _construct(kind: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_for_device(kind):
        return type.__call__(kind, *args, **kwargs)
    device = kwargs.pop("device", None)
    device = "tpu" if device is None else device
    like = torch.empty(0, dtype=kind.dtype, layout=kind.layout, device=device)
    return like.new(*args, **kwargs)


def _has_type(kind: Any, x: Any) -> bool:
    if not _is_for_device(kind):
        return bool(_is_instance(kind, x))
    is_on_device = isinstance(x, torch.Tensor) and x.device.type == "tpu"
    return is_on_device and (x.dtype, x.layout) == (kind.dtype, kind.layout)


def install() -> None:
    _C.set_class_attribute(_TensorType, "__call__", _construct)
    _C.set_class_attribute(_TensorType, "__instancecheck__", _has_type)
    is_default = False

    @around(torch, "set_default_tensor_type")
    def _(original: Any, kind: Any) -> None:
        nonlocal is_default
        if isinstance(kind, str) and kind.startswith("torch.cuda."):
            kind = getattr(torch.cuda, kind.removeprefix("torch.cuda."), kind)
        was_default, is_default = is_default, _is_for_device(kind) and not kind.is_sparse
        if is_default:
            torch.set_default_dtype(kind.dtype)
        else:
            original(kind)
        if is_default or was_default:
            torch.set_default_device("tpu" if is_default else None)
