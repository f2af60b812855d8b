"""Makes an op of a kernel's TTIR, and calls it with the storages of its pointers."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch

from torch_pjrt._kernels import names
from torch_pjrt._kernels.triton.analysis import Analysis
from torch_pjrt._kernels.triton.memory import Memory, Storage
from torch_pjrt._kernels.triton.translation import Translation
from torch_pjrt._kernels.triton.trips import Trips
from torch_pjrt._kernels.triton.ttir import Op
from torch_pjrt._kernels.triton.values import DType, dtype_of, hlo, with_rank

# The lanes' tiles together hold at most this many elements, which bounds the temporaries.
_MAX_ELEMENTS = 1 << 19
_MAX_PROGRAMS = 2**31 - 1 - _MAX_ELEMENTS
# Each storage has this many addresses to itself, so that a pointer tells which one it is in.
_STORAGE_SPACING = 1 << 44

_library = torch.library.Library(names.TRITON, "FRAGMENT")
_overloads = itertools.count()

# For each pointer that is followed, the number of its storage.
Sharing = tuple[int, ...]


def _whole_storage(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """`data` has a version counter of its own. A launch on a GPU does not count as a write."""
    size = tensors[0].untyped_storage().nbytes()
    for tensor in tensors:
        if tensor.nbytes == size and tensor.is_contiguous():
            return tensor.data
    narrowest = min(tensors, key=torch.Tensor.element_size)
    return narrowest.data.as_strided([size // narrowest.element_size()], [1], 0)


class Kernel:
    """One kernel, for one set of argument types and constants."""

    def __init__(self, name: str, function: Op) -> None:
        self._name, self._function = re.sub(r"\W", "_", name, flags=re.ASCII), function
        self._analysis = Analysis(function)
        self._followed = sorted(self._analysis.narrowest_bytes)
        self._ops: dict[Sharing, Any] = {}
        self._lane_counts: list[int] = []

    def launch(self, grid: Sequence[int], arguments: Sequence[Any]) -> None:
        """Takes a tensor or a number for each parameter of the TTIR."""
        sizes = [int(size) for size in grid] + [1] * (3 - len(grid))
        if len(sizes) != 3 or min(sizes) < 0 or math.prod(sizes) > _MAX_PROGRAMS:
            raise ValueError(
                f"{self._name}: a grid has up to three sizes, none negative, and up to "
                f"{_MAX_PROGRAMS} programs, got {tuple(grid)}"
            )
        if not self._followed or 0 in sizes:
            return
        groups: dict[int, list[torch.Tensor]] = {}
        keys = [self._storage_key(position, arguments[position]) for position in self._followed]
        for key, position in zip(keys, self._followed, strict=True):
            groups.setdefault(key, []).append(arguments[position])
        sharing = tuple(map(list(groups).index, keys))
        op = self._ops.get(sharing) or self._define(sharing)
        op(
            *map(_whole_storage, groups.values()),
            self._lanes(math.prod(sizes)),
            *sizes,
            *map(_number, arguments),
        )

    def _storage_key(self, position: int, tensor: Any) -> int:
        if not isinstance(tensor, torch.Tensor) or tensor.device.type != "tpu":
            found = f"one on {tensor.device}" if isinstance(tensor, torch.Tensor) else repr(tensor)
            raise ValueError(
                f"{self._name}: pointer argument {position} must be a tensor on the device, "
                f"got {found}"
            )
        return tensor.untyped_storage()._cdata

    def _lanes(self, programs: int) -> int:
        """Any count serves any grid, so one that is in use is kept unless it would waste much."""
        analysis = self._analysis
        most = 1 if analysis.runs_in_order else max(1, _MAX_ELEMENTS // analysis.largest_tile)
        best = min(1 << (programs - 1).bit_length(), most)
        for count in self._lane_counts:
            if best <= 64 * count and (count <= 8 * best or not analysis.has_loops):
                return count
        self._lane_counts.append(best)
        return best

    def _positions(self, sharing: Sharing) -> list[list[int]]:
        """For each storage, the parameters that point into it."""
        pairs = list(zip(self._followed, sharing, strict=True))
        return [[p for p, n in pairs if n == number] for number in range(max(sharing) + 1)]

    def _define(self, sharing: Sharing) -> Any:
        written = [not self._analysis.written.isdisjoint(p) for p in self._positions(sharing)]
        tensors = [f"Tensor{f'(a{i}!)' * mark} storage{i}" for i, mark in enumerate(written)]
        numbers = [f"Scalar argument{i}" for i in range(len(self._analysis.parameters))]
        parameters = ", ".join([*tensors, "int lanes", "int x", "int y", "int z", *numbers])
        overload = f"v{next(_overloads)}"
        _library.define(f"{self._name}.{overload}({parameters}) -> ()")
        name = f"{names.TRITON}::{self._name}"
        hlo.register_lowering(name, overload, lambda call: self._lower(sharing, call))
        names.defined.add(f"{name}.{overload}")
        packet = getattr(getattr(torch.ops, names.TRITON), self._name)
        return self._ops.setdefault(sharing, getattr(packet, overload))

    def _lower(self, sharing: Sharing, call: Any) -> list[Any]:
        analysis, groups, given = self._analysis, self._positions(sharing), call.args
        tensors, (lanes, *rest) = given[: len(groups)], given[len(groups) :]
        grid, numbers = rest[:3], rest[3:]
        storages = [
            Storage(
                tensor.value(),
                min(analysis.narrowest_bytes[position] for position in positions),
                (1 + number) * _STORAGE_SPACING,
                not analysis.written.isdisjoint(positions),
            )
            for number, (tensor, positions) in enumerate(zip(tensors, groups, strict=True))
        ]
        owners = {p: storages[number] for p, number in zip(self._followed, sharing, strict=True)}
        arguments, examples = [], {}
        for position, parameter in enumerate(analysis.parameters):
            value = numbers[position].to(dtype_of(parameter))
            value = value + owners[position].base if position in owners else value
            arguments.append(with_rank(value, 1))
            examples[parameter] = numbers[position].example()
        targets = {
            op: list(dict.fromkeys(owners[position] for position in sorted(positions)))
            for op, positions in analysis.targets.items()
        }
        sizes = [size.example() for size in grid]
        translation = Translation(
            Memory(targets, storages), Trips(examples, sizes), lanes.integer()
        )
        grid = [size.to(DType.int32) for size in grid]
        translation.run_grid(self._function, arguments, grid, math.prod(sizes))
        for tensor, storage in zip(tensors, storages, strict=True):
            if storage.is_written:
                call.write(tensor, storage.as_tensor())
        return []


def _number(argument: Any) -> Any:
    """A pointer is passed as its offset in its storage."""
    if isinstance(argument, torch.Tensor):
        return argument.storage_offset() * argument.element_size()
    return argument - 2**64 if isinstance(argument, int) and argument >= 2**63 else argument
