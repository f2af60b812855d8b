"""Triton launches only on a GPU. A kernel that is given the device's tensors is translated."""

import sys
from collections.abc import Iterable
from typing import Any

import torch

from torch_pjrt import _cuda
from torch_pjrt._base.imports import when_imported
from torch_pjrt._base.patching import around, assign

VERSIONS = ">=3.7,<3.10"


def _is_ours(arguments: Iterable[Any]) -> bool:
    return _cuda.has_no_gpu() or any(getattr(x, "is_tpu", False) for x in arguments)


def _install_driver(module: Any) -> None:
    @around(module, "_create_driver")
    def _(original: Any) -> Any:
        from torch_pjrt._kernels.triton.driver import Driver

        return Driver() if _cuda.has_no_gpu() else original()


def _translate_launches(jit: Any) -> None:
    @around(jit.JITFunction, "run")
    def _(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_ours([*args, *kwargs.values()]):
            return original(function, *args, **kwargs)
        from torch_pjrt._kernels.triton import front_end

        return front_end.run(function, *args, **kwargs)

    _trace_in_exports(jit.JITFunction)
    when_imported("torch._dynamo", _trace_launches)


def _trace_in_exports(kernel_class: Any) -> None:
    """An export that is not strict runs the model's own code, on tensors that hold no data."""

    @around(kernel_class, "run")
    def _(original: Any, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_exporting() and not kwargs.get("warmup")
        if not (is_traced and _is_ours([*args, *kwargs.values()])):
            return original(kernel, *args, **kwargs)
        grid = kwargs.pop("grid")
        kwargs.pop("warmup", None)
        return torch.library.wrap_triton(kernel)[grid](*args, **kwargs)


def _trace_launches(dynamo: Any) -> None:
    """Dynamo knows a kernel only beside a GPU. `has_triton` stays false for all others, which would
    leave their plain ops for slower kernels."""
    import triton
    from torch._higher_order_ops import triton_kernel_wrap

    keys: Any = torch._C.DispatchKey
    for kind in ("mutation", "functional"):
        op = getattr(triton_kernel_wrap, f"triton_kernel_wrapper_{kind}")
        op.fallthrough(keys.AutogradPrivateUse1)
        op.fallthrough(keys.AutocastPrivateUse1)
    variables = dynamo.variables

    @around(variables.builder.VariableBuilder, "_wrap")
    def _(original: Any, builder: Any, value: Any) -> Any:
        if isinstance(value, triton.JITFunction | triton.runtime.Autotuner):
            builder.install_guards(dynamo.guards.GuardBuilder.ID_MATCH)
            return variables.functions.TritonKernelVariable(
                value, None, None, source=builder.source
            )
        if value is triton.set_allocator:
            return variables.functions.TritonSetAllocatorVariable(value)
        return original(builder, value)


def _take_first_configuration(module: Any) -> None:
    """Timing them would compile each, and would tune for the translation and not for the chip."""
    tuner = module.Autotuner

    def is_ours(self: Any) -> bool:
        return _is_ours((self.nargs or {}).values())

    @around(tuner, "prune_configs")
    def _(original: Any, self: Any, kwargs: dict[str, Any]) -> Any:
        configs = original(self, kwargs)
        if not is_ours(self):
            return configs
        refused = sys.modules["triton.compiler.errors"].CompileTimeAssertionFailure
        for config in configs[:-1]:
            settings = {**kwargs, **config.all_kwargs(), "warmup": True}
            settings.setdefault("grid", None)
            if config.pre_hook:
                config.pre_hook({**self.nargs, **settings})
            try:
                self.fn.run(*self.nargs.values(), **settings)
            except refused:
                continue
            return [config]
        return configs[-1:]

    @around(tuner, "_bench")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        return [0.0] * 3 if is_ours(self) else original(self, *args, **kwargs)

    on_disk = tuner.check_disk_cache

    def check_disk_cache(self: Any, key: Any, configs: Any, tune: Any) -> Any:
        return tune() if is_ours(self) else on_disk(self, key, configs, tune)

    assign(tuner, "check_disk_cache", check_disk_cache)
    _trace_in_exports(tuner)


PATCHES = {
    "triton.runtime.driver": _install_driver,
    "triton.runtime.jit": _translate_launches,
    "triton.runtime.autotuner": _take_first_configuration,
}
