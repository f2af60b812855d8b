"""Models as StableHLO with safetensors weights. docs/guides/export.md describes the format."""

import os
from collections.abc import Callable
from typing import Any


def export(
    model: Any,
    path: str | os.PathLike[str],
    args: tuple[Any, ...] | None = None,
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> None:
    """Writes a module, or a program from `torch.export`, into the folder `path`.

    It is exported for the sizes of `args` and `kwargs`, which a program has examples of. Those
    that `dynamic_shapes` names, as for `torch.export.export`, may vary.
    """
    _require_device()
    from torch_pjrt._export import writing

    writing.write(model, path, args, kwargs, dynamic_shapes)


def load(path: str | os.PathLike[str], device: Any = "tpu") -> Callable[..., Any]:
    """Returns what `export` wrote as a function, with its tensors by name in `.weights`."""
    _require_device()
    from torch_pjrt._export import running

    return running.load(path, device)


def _require_device() -> None:
    import torch

    if not hasattr(torch, "tpu"):
        raise RuntimeError('the "tpu" device is not registered; call torch_pjrt.register() first')
