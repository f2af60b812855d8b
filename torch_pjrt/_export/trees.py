"""Arguments and results as JSON, so that no class of the model's is needed to load them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils import _pytree

from torch_pjrt._export.layout import describe, spec_of

Tree = dict[str, Any]
VARIES = "?"  # In place of a size.


def _children(value: Any) -> Any:
    """A plain tuple, list or dict for anything that holds other things."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return list(value) if isinstance(value, list) else tuple(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    node = _pytree.SUPPORTED_NODES.get(type(value))
    return list(node.flatten_fn(value)[0]) if node else None


def flatten(value: Any, tensors: list[torch.Tensor]) -> Tree:
    """Appends the value's tensors."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return {"tensor": spec_of(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return {"value": value}
    children = _children(value)
    if children is None:
        raise TypeError(f"export: an argument or result cannot be a {type(value).__name__}")
    if isinstance(children, dict):
        if odd := [key for key in children if not isinstance(key, str | int)]:
            raise TypeError(f"export: a dict's keys must be strings or integers, got {odd[0]!r}")
        return {"dict": [[key, flatten(child, tensors)] for key, child in children.items()]}
    return {type(children).__name__: [flatten(child, tensors) for child in children]}


def specs(tree: Tree) -> list[dict[str, Any]]:
    """Those of its tensors. Raises for a tree that `flatten` cannot have made."""
    ((kind, content),) = tree.items()
    if kind == "tensor":
        like = torch.empty(content["shape"], dtype=getattr(torch, content["dtype"]), device="meta")
        if spec_of(like) != content:
            raise ValueError(f"{content} describes no tensor")
        return [content]
    if kind == "value":
        return []
    if kind not in ("dict", "tuple", "list"):
        raise ValueError(f"{kind!r} is no kind of argument or result")
    children = dict(content).values() if kind == "dict" else content
    return [spec for child in children for spec in specs(child)]


def build(tree: Tree, tensors: Iterator[torch.Tensor], device: torch.device) -> Any:
    """Empty tensors are not among those given."""
    ((kind, content),) = tree.items()
    if kind == "tensor" and 0 in content["shape"]:
        return torch.empty(content["shape"], dtype=getattr(torch, content["dtype"]), device=device)
    if kind in ("tensor", "value"):
        return next(tensors) if kind == "tensor" else content
    if kind == "dict":
        return {key: build(child, tensors, device) for key, child in content}
    built = [build(child, tensors, device) for child in content]
    return tuple(built) if kind == "tuple" else built


def _fits(spec: dict[str, Any], wanted: dict[str, Any]) -> bool:
    if spec["dtype"] != wanted["dtype"] or len(spec["shape"]) != len(wanted["shape"]):
        return False
    return all(b in (a, VARIES) for a, b in zip(spec["shape"], wanted["shape"], strict=True))


def match(tree: Tree, value: Any, where: str) -> list[torch.Tensor]:
    """The tensors of a value that must be like the one that was exported."""
    ((kind, content),) = tree.items()
    is_tensor = isinstance(value, torch.Tensor)
    if kind == "tensor":
        if is_tensor and _fits(spec_of(value), content):
            return [value]
        expected = describe(content)
    elif kind == "value":
        if not is_tensor and value == content:
            return []
        expected = repr(content)
    else:
        parts = dict(content) if kind == "dict" else dict(enumerate(content))
        given = None if is_tensor else _children(value)
        given = dict(enumerate(given)) if isinstance(given, list | tuple) else given
        if given is not None and given.keys() == parts.keys():
            found = (match(part, given[key], f"{where}[{key!r}]") for key, part in parts.items())
            return [tensor for tensors in found for tensor in tensors]
        expected = _shown(dict(content) if kind == "dict" else content)
    raise ValueError(f"the program was exported with {where} as {expected}, got {_shown(value)}")


def _shown(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return describe(spec_of(value))
    if isinstance(value, Mapping):
        return f"the keys {list(value)}"
    return f"{len(value)} items" if isinstance(value, list | tuple) else repr(value)
