"""Gets TTIR from Triton's own compiler, which needs no GPU for that."""

import copy
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import triton
from triton._C.libtriton import ir
from triton.compiler import ASTSource, CompilationError, make_backend
from triton.runtime import jit

from torch_pjrt._kernels.triton import ttir
from torch_pjrt._kernels.triton.driver import TARGET
from torch_pjrt._kernels.triton.launch import Kernel

_OPTIONS = {
    "num_ctas": 1,
    "supported_fp8_dtypes": ("fp8e4b8", "fp8e4nv", "fp8e5", "fp8e5b16"),
}


def _leaves(kind: Any, argument: Any) -> Iterator[Any]:
    """What an argument of this type becomes among the TTIR's parameters."""
    if isinstance(kind, tuple):
        for pair in zip(kind, argument, strict=True):
            yield from _leaves(*pair)
    elif kind.startswith("tensordesc"):
        layout = [*argument.shape, *argument.strides]
        yield from _leaves("*", argument.base)
        yield from [*layout, argument.padding == "nan"]
        if hasattr(argument, "round_f32_to_tf32"):
            yield argument.round_f32_to_tf32
        yield from layout
    elif kind != "constexpr":
        yield argument.base if isinstance(argument, jit.TensorWrapper) else argument


class CompiledKernel:
    """What a launch returns. Scripts size their grids by its registers and shared memory."""

    n_regs, n_spills = 32, 0

    def __init__(self, function: Any, source: Any, options: Any) -> None:
        backend, context = make_backend(TARGET), ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        module = source.make_ir(TARGET, options, functions, backend.get_module_map(), context)
        module = backend.make_ttir(module, {}, options, TARGET.arch)
        self.name, self.asm = function.__name__, {"ttir": module.str()}
        self.metadata = SimpleNamespace(**vars(options), name=self.name, shared=1024)
        # MLIR prints a module that fails verification in the generic form, and this name is not
        # allowed on one. The bindings have no other way to ask for that form.
        module.set_attr("generic", ir.builder(context).get_unit_attr())
        library = os.path.dirname(triton.__file__) + os.sep
        self._kernel = Kernel(self.name, ttir.parse_kernel(module.str(), library))
        self._kinds = tuple(source.signature.values())

    def _init_handles(self) -> None:
        """On a GPU this loads the binary. Here there is none."""

    def launch(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        pairs = zip(self._kinds, arguments, strict=False)  # Constants at the end may be left out.
        self._kernel.launch(grid, [leaf for pair in pairs for leaf in _leaves(*pair)])

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return lambda *arguments, stream=None: self.launch(grid, arguments)


class _Variants:
    def __init__(self, function: Any, fixes_ones: bool = False) -> None:
        self.backend, self.fixes_ones = make_backend(TARGET), fixes_ones
        # Triton would make a variant for an argument that is 1, or that 16 divides.
        parameters = [copy.copy(parameter) for parameter in function.params]
        for parameter in parameters:
            parameter.do_not_specialize |= not fixes_ones
            parameter.do_not_specialize_on_alignment = True
        self._bind = jit.create_function_from_signature(
            function.signature, parameters, self.backend
        )
        self._keys: dict[Any, str] = {}
        self._kernels: dict[str, CompiledKernel] = {}

    def find(self, function: Any, args: Any, kwargs: Any) -> tuple[CompiledKernel, dict[str, Any]]:
        """Also gives the arguments by name."""
        bound, kinds, given = self._bind(*args, **kwargs)
        # A kernel reads its global constants when it is compiled. Hashing its source finds them.
        source_hash = function.cache_key
        constants = [scope.get(name) for (name, _), (_, scope) in function.used_global_vals.items()]
        key = jit.compute_cache_key(self._keys, kinds, (source_hash, given, constants))
        if key not in self._kernels:
            settings = {**kwargs, **_OPTIONS, "sanitize_overflow": kwargs["debug"]}
            options, *source = function._pack_args(self.backend, settings, bound, kinds, given)
            self._kernels[key] = CompiledKernel(function, ASTSource(function, *source), options)
        return self._kernels[key], bound


_variants: weakref.WeakKeyDictionary[Any, _Variants] = weakref.WeakKeyDictionary()


def run(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> CompiledKernel:
    """Takes the place of `JITFunction.run`."""
    kwargs["debug"] = bool(kwargs.get("debug", function.debug) or triton.knobs.runtime.debug)
    for hook in function.pre_run_hooks:
        hook(*args, **kwargs)
    variants = _variants.get(function) or _variants.setdefault(function, _Variants(function))
    try:
        kernel, bound = variants.find(function, args, kwargs)
    except CompilationError:
        if variants.fixes_ones:
            raise
        # The kernel may count on a 1 being a constant, as a descriptor's last stride must be.
        variants = _variants[function] = _Variants(function, fixes_ones=True)
        kernel, bound = variants.find(function, args, kwargs)
    if not warmup:
        kernel.launch(grid(bound) if callable(grid) else grid, list(bound.values()))
    return kernel
