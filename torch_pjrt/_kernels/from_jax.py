"""JAX functions as StableHLO. JAX only traces here; it runs nothing and opens no chip."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from torch_pjrt._base import environment
from torch_pjrt._device import _devices, _state
from torch_pjrt._kernels import definition
from torch_pjrt._platform import discovery

try:
    import jax
    from jax._src.config import pallas_tpu_interpret_mode_context_manager as _interpret
except ImportError as error:
    raise ImportError(f"JAX kernels need JAX; install torch-pjrt[jax] ({error})") from None


def _keep_jax_off_the_chips() -> None:
    """On a TPU host, `import jax` itself asks for "tpu,cpu", and so do some images' variables."""
    names = [name.strip() for name in (jax.config.jax_platforms or "").split(",")]
    if discovery.wants_chips() or not environment.text("JAX_PLATFORMS"):
        others = [name for name in names if name not in ("", "tpu")]
        jax.config.update("jax_platforms", ",".join(others) or "cpu")


_keep_jax_off_the_chips()


def _for_chip() -> Any:
    """Pallas asks which chip it lowers for. Where none is at hand, it is told a v6e."""
    is_real = _state.platform_name() == "tpu"
    kind = _devices.get_device_name() if is_real else "TPU v6 lite"
    chip = jax.sharding.AbstractDevice(kind, num_cores=1, platform="tpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip))


def write(function: Callable[..., Any], for_tpu: bool, arguments: list[Any]) -> str:
    """Pallas kernels become Mosaic for a TPU, and plain StableHLO, by interpreting, elsewhere."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]

    def of_arrays(*arrays: Any) -> Any:
        rest = iter(arrays)
        return function(*(next(rest) if isinstance(x, torch.Tensor) else x for x in arguments))

    is_wide = any(x.dtype.to_real().itemsize == 8 for x in tensors)
    before = _interpret.swap_local(None if for_tpu else True)
    try:
        with jax.enable_x64(is_wide), _for_chip() if for_tpu else contextlib.nullcontext():
            types = [
                jax.ShapeDtypeStruct(x.shape, jax.numpy.dtype(str(x.dtype).removeprefix("torch.")))
                for x in tensors
            ]
            traced = jax.jit(of_arrays, keep_unused=True).trace(*types)
            return str(traced.lower(lowering_platforms=("tpu" if for_tpu else "cpu",)).as_text())
    finally:
        _interpret.set_local(before)


def define(
    name: str, function: Callable[..., Any], schema: str, backward: Callable[..., Any] | None
) -> Any:
    def writer(target: Callable[..., Any]) -> definition.Writer:
        return lambda for_tpu, arguments: write(target, for_tpu, arguments)

    parsed = definition.parse(name, schema)
    if parsed.is_mutable:
        return definition.define(name, schema, writer(function), backward)
    count = len(parsed.returns)
    places = [i for i, a in enumerate(parsed.arguments) if str(a.type) == "Tensor"]

    def pull_back(*all_arguments: Any) -> list[Any]:
        grads, arguments = all_arguments[:count], list(all_arguments[count:])

        def of_tensors(*tensors: Any) -> list[Any]:
            given = dict(zip(places, tensors, strict=True))
            results = function(*(given.get(i, x) for i, x in enumerate(arguments)))
            return [x for x in jax.tree.leaves(results) if _is_inexact(x)]

        tensors = [arguments[i] for i in places]
        found = jax.vjp(of_tensors, *tensors)[1]([x for x in grads if _is_inexact(x)])
        return [g if _is_inexact(x) else x for g, x in zip(found, tensors, strict=True)]

    def jax_backward(*all_arguments: Any) -> list[Any]:
        found = pull_back_op(*all_arguments)
        grads = dict(zip(places, found if len(places) > 1 else [found], strict=True))
        arguments = enumerate(all_arguments[count:])
        return [grads[i] if i in grads and x.requires_grad else None for i, x in arguments]

    op = definition.define(name, schema, writer(function), backward or jax_backward)
    if backward is None:
        taken = [f"Tensor _grad{i}" for i in range(count)]
        taken.append(str(parsed).partition("(")[2].rpartition(") ->")[0])
        pull_back_schema = f"({', '.join(taken)}) -> {definition.returning(len(places))}"
        pull_back_op = definition.define(f"{name}_vjp", pull_back_schema, writer(pull_back), None)
    return op


def _is_inexact(x: Any) -> bool:
    return bool(jax.numpy.issubdtype(x.dtype, jax.numpy.inexact))
