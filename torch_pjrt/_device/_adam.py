"""Records Adam's update of a parameter as one op, where PyTorch's foreach form records eight."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._base.patching import assign
from torch_pjrt._device import _composites

_RARE_OPTIONS = ("amsgrad", "capturable", "differentiable", "has_complex", "maximize")


def _suits(tensors: list[list[Tensor]], steps: list[Tensor], options: dict[str, Any]) -> bool:
    parameters, grads = tensors[:2]
    return (
        bool(parameters)
        and not any(options[name] for name in _RARE_OPTIONS)
        and not any(isinstance(value, Tensor) for value in options.values())
        and _composites.are_plain(parameters[0])
        and {type(x) for x in (*parameters, *grads)} <= {Tensor, torch.nn.Parameter}
        and len({x.device for x in parameters}) == 1
        and all(step.is_cpu for step in steps)
    )


def _step(tensors: list[list[Tensor]], steps: list[Tensor], options: dict[str, Any]) -> None:
    lr, beta1, beta2, decay = (options[name] for name in ("lr", "beta1", "beta2", "weight_decay"))
    torch._foreach_add_(steps, torch.ones((), device="cpu"), alpha=1.0)
    counts = [step.item() for step in steps]
    is_decoupled = options["decoupled_weight_decay"]
    torch.ops.torch_pjrt._adam_step_.default(
        *tensors,
        [-lr / (1 - beta1**count) for count in counts],
        [(1 - beta2**count) ** 0.5 for count in counts],
        beta1,
        beta2,
        options["eps"],
        0 if is_decoupled else decay,
        1 - lr * decay if is_decoupled else 1,
    )


@functools.cache
def install() -> None:
    module = importlib.import_module("torch.optim.adam")
    original = module._multi_tensor_adam

    def multi_tensor_adam(*lists: list[Tensor], **options: Any) -> None:
        if torch.compiler.is_compiling() or not _suits(list(lists[:4]), lists[5], options):
            original(*lists, **options)
        else:
            _step(list(lists[:4]), lists[5], options)

    assign(module, "_multi_tensor_adam", multi_tensor_adam)
