"""A loaded program whose sizes vary. Its ops are lowered here, and padded to the size's bucket."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._base import _C
from torch_pjrt._device import _buckets
from torch_pjrt._export import graphs, layout, trees
from torch_pjrt._export.sizes import Sizes


class VaryingExported:
    def __init__(self, folder: Path, manifest: dict[str, Any], device: torch.device) -> None:
        self._device = device
        stored = layout.read_graph(folder, manifest)
        try:
            self._arguments, self._keywords = stored["inputs"]["tuple"]
            self._outputs, self._specs = stored["outputs"], dict(manifest["weights"])
            self._sizes, run = Sizes(stored["sizes"]), graphs.Interpreter(stored["graph"])
            self._written = stored["written"]
            # The core's graph would hide a circle through this object from the garbage collector.
            function = _as_function(run, stored["sources"], stored["writes"], stored["results"])
        except (LookupError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise ValueError(f"load: {folder / layout.GRAPH} is damaged: {error!r}") from None
        self.weights = layout.read_weights(folder, self._specs, device)
        traits = _C.GraphTraits(
            is_optimizer=False, is_inference=True, wants_one_launch=False, has_declared_sizes=True
        )
        self._graph = _C.Graph(function, traits, run.is_repeatable)
        self._declared: set[tuple[int, ...]] = set()

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = trees.match(self._arguments, args, "args")
        given += trees.match(self._keywords, kwargs, "kwargs")
        values, weights = self._sizes.read(given), []
        for name, spec in self._specs.items():
            weights += trees.match({"tensor": spec}, self.weights[name], f"weights[{name!r}]")
        with (
            torch.no_grad(),
            torch.autocast("tpu", enabled=False),
            torch.accelerator.device_index(self._device.index),
        ):
            originals = given + weights
            inputs = [tensor.to(self._device).contiguous() for tensor in originals]
            self._declare(values, inputs, len(given))
            results = self._graph(inputs)
            for position in self._written:
                if inputs[position] is not originals[position]:
                    originals[position].copy_(inputs[position])
        return trees.build(self._outputs, iter(results), self._device)

    def _declare(self, values: _buckets.Values, inputs: list[Tensor], count: int) -> None:
        def arguments_at(probe: _buckets.Values) -> list[Tensor]:
            pairs = zip(inputs, self._sizes.shapes_at(probe), strict=False)
            return [
                x if list(x.shape) == dims else x.new_empty(dims) for x, dims in pairs
            ] + inputs[count:]

        if (bucket := tuple(self._sizes.bucket(values).values())) not in self._declared:
            self._declared.add(bucket)
            _buckets.declare(self._graph, self._device, self._sizes.probes(values), arguments_at)


def _as_function(run: graphs.Interpreter, sources: Any, writes: Any, results: Any) -> Any:
    def function(*tensors: Tensor) -> list[Tensor]:
        made = run(*(tensors[x["tensor"]] if "tensor" in x else x["value"] for x in sources))
        for result, position in writes:
            tensors[position].copy_(made[result])
        return [made[result] for result in results]

    return function
