"""Makes a torch.library op of something that writes StableHLO."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_pjrt._base import _C
from torch_pjrt._kernels import names
from torch_pjrt._kernels.text import Text

# Gets whether the text is for a TPU, and the op's arguments with meta tensors for the tensors.
Writer = Callable[[bool, list[Any]], str]

_ELEMENT = "(int|SymInt|float|complex|number|bool|str|ScalarType)"
_PASSABLE = re.compile(rf"(Optional\[)?(Tensor|{_ELEMENT}|List\[{_ELEMENT}\])\]?")

_libraries: list[torch.library.Library] = []


def count_parameters(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    if any(p.kind == p.VAR_POSITIONAL for p in parameters):
        raise ValueError("a kernel whose function takes *args needs a schema")
    return sum(p.default is p.empty and p.kind < p.KEYWORD_ONLY for p in parameters)


def returning(results: int) -> str:
    return "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"


def schema_of(parameters: int, results: int) -> str:
    return f"({', '.join(f'Tensor x{i}' for i in range(parameters))}) -> {returning(results)}"


def meta_tensor(argument: Any) -> Any:
    if isinstance(argument, _C.Type):
        return torch.empty(argument.dims, dtype=getattr(torch, argument.dtype), device="meta")
    return argument


def _specification(argument: Any) -> Any:
    """What the core would pass. A symbolic size becomes fixed, since the text is for one size."""
    if isinstance(argument, torch.Tensor):
        return _C.Type(str(argument.dtype).removeprefix("torch."), list(map(int, argument.shape)))
    if isinstance(argument, list | tuple):
        return [_specification(item) for item in argument]
    if isinstance(argument, torch.SymFloat):
        return float(argument)
    return int(argument) if isinstance(argument, torch.SymInt) else argument


def parse(name: str, schema: str) -> torch.FunctionSchema:
    if not re.fullmatch(r"\w+::\w+", name):
        raise ValueError(f'a kernel needs a name like "library::op", got {name!r}')
    parsed = torch._C.parse_schema(name + schema)
    if any(str(result.type) != "Tensor" or result.alias_info for result in parsed.returns):
        raise ValueError(f"{name}: a kernel returns only new tensors, got {schema!r}")
    if not parsed.returns and not parsed.is_mutable:
        raise ValueError(f"{name}: a kernel returns or writes a tensor, got {schema!r}")
    if any(a.alias_info and (not a.is_write or str(a.type) != "Tensor") for a in parsed.arguments):
        raise ValueError(f"{name}: a written argument is marked as Tensor(a!), got {schema!r}")
    if any(a.kwarg_only or re.match(r"List.*Tensor", str(a.type)) for a in parsed.arguments):
        raise ValueError(
            f"{name}: a kernel takes no keyword-only argument or tensor list, got {schema!r}"
        )
    for argument in parsed.arguments:
        if not _PASSABLE.fullmatch(str(argument.real_type)):
            raise ValueError(
                f"{name}: a kernel takes tensors, numbers, bools, strings and dtypes, or flat "
                f"lists of the last four, but {argument.name} is a {argument.real_type}"
            )
    return parsed


def define(name: str, schema: str, write: Writer, backward: Callable[..., Any] | None) -> Any:
    parsed = parse(name, schema)
    count = len(parsed.returns)
    written = [i for i, argument in enumerate(parsed.arguments) if argument.is_write]
    if written and backward:
        raise ValueError(f"{name}: a kernel that writes to its arguments takes no backward")

    def provide(for_tpu: bool, arguments: list[Any]) -> _C.Module:
        with torch.utils._python_dispatch._disable_current_modes():
            text = Text(write(for_tpu, [meta_tensor(argument) for argument in arguments]))
        given = [str(argument) for argument in arguments if isinstance(argument, _C.Type)]
        if given != (taken := list(map(str, text.parameters))):
            raise ValueError(f"{name}: @main takes ({', '.join(taken)}), got ({', '.join(given)})")
        if len(text.results) != count + len(written):
            raise ValueError(
                f"{name}: @main gives {len(text.results)} results, but the schema is {schema!r}"
            )
        for place, result in zip(written, text.results[count:], strict=True):
            if str(result) != str(arguments[place]):
                raise ValueError(
                    f"{name}: {parsed.arguments[place].name} is a {arguments[place]}, but @main "
                    f"gives a {result} as its new value"
                )
        return text.module()

    def fake(*given: Any) -> Any:
        arguments = [*given, *(a.default_value for a in parsed.arguments[len(given) :])]
        module = provide(False, [_specification(argument) for argument in arguments])
        like = next(x for x in arguments if isinstance(x, torch.Tensor))
        types = module.results[:count]
        results = [like.new_empty(r.dims, dtype=getattr(torch, r.dtype)) for r in types]
        return results[0] if count == 1 else tuple(results) or None

    namespace, op = name.split("::")
    library = torch.library.Library(namespace, "FRAGMENT")
    library.define(op + schema, tags=[torch.Tag.pt2_compliant_tag])
    _libraries.append(library)
    names.defined.add(name)
    _C.register_kernel(name, provide)
    torch.library.register_fake(name, fake, lib=library)
    if not written:
        torch.library.register_autograd(
            name, _gradient(name, backward), setup_context=_save, lib=library
        )
    return getattr(getattr(torch.ops, namespace), op)


def _save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in inputs))
    ctx.others = [None if isinstance(x, torch.Tensor) else x for x in inputs]


def _gradient(name: str, backward: Callable[..., Any] | None) -> Callable[..., Any]:
    def gradient(ctx: Any, *grads: torch.Tensor) -> Any:
        if backward is None:
            raise RuntimeError(f"{name} has no gradient; pass backward= when defining it")
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        found = backward(*grads, *(other if x is None else x for x, other in pairs))
        return tuple(found) if isinstance(found, list | tuple) else found

    return gradient
