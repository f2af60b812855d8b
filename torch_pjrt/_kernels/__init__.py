"""Custom kernels: StableHLO text, or a JAX function, as a PyTorch op."""

from collections.abc import Callable
from typing import Any

Backward = Callable[..., Any]


def offer_pallas_kernels() -> None:
    from torch_pjrt._base import _C, environment
    from torch_pjrt._kernels import flash_attention, paged_attention

    if environment.flag("TORCH_PJRT_PALLAS_ATTENTION", default=True):
        _C.set_kernel_provider("attention", flash_attention.provide)
        _C.set_kernel_provider("paged_attention", paged_attention.provide)


def stablehlo_op(
    name: str,
    module: str | Callable[..., str],
    *,
    schema: str | None = None,
    backward: Backward | None = None,
) -> Any:
    """Defines the op `name`, such as "mine::scale", from StableHLO with a function `@main`.

    `module` is the text, or a function that writes it from the op's arguments, with meta tensors
    for the tensors. `backward` gets the gradient of each result and then the op's arguments, and
    returns a gradient or None for each argument. After its results, `@main` gives the new value
    of each argument that the schema marks as written. docs/guides/kernels.md has examples.
    """
    from torch_pjrt._kernels import definition, text

    if isinstance(module, str):
        fixed = text.Text(module)
        schema = schema or definition.schema_of(len(fixed.parameters), len(fixed.results))
        return definition.define(name, schema, lambda _, arguments: module, backward)
    schema = schema or definition.schema_of(definition.count_parameters(module), 1)
    return definition.define(name, schema, lambda _, arguments: module(*arguments), backward)


def jax_op(
    name: str,
    function: Callable[..., Any],
    *,
    schema: str | None = None,
    backward: Backward | None = None,
) -> Any:
    """Defines the op `name` from a JAX function, which may call Pallas kernels.

    With no `backward`, the gradient is JAX's own.
    """
    from torch_pjrt._kernels import definition, from_jax

    schema = schema or definition.schema_of(definition.count_parameters(function), 1)
    return from_jax.define(name, function, schema, backward)
