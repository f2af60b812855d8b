"""torchtitan reads its experts' token counts on the host, and every new routing would compile."""

import dataclasses
from typing import Any

import torch

from torch_pjrt._base import environment
from torch_pjrt._base.patching import around
from torch_pjrt._device import ExpertRouting

VERSIONS = ">=0.3,<0.4"


def _route_on_the_device(module: Any) -> None:
    owner, local = module.AllToAllTokenDispatcher, module.LocalTokenDispatcher
    routed = dataclasses.make_dataclass(
        "Routed", ["routing"], bases=(module.LocalDispatchMetadata,), frozen=True
    )

    @around(owner, "dispatch")
    def _(original: Any, self: Any, x: torch.Tensor, *choices: torch.Tensor) -> Any:
        # A subclass pads each expert's rows for its own kernels.
        if type(self) is not owner or self.ep_mesh is None or x.device.type != "tpu":
            return original(self, x, *choices)
        tokens, counts, order = local.dispatch(self, x, *choices)
        ranks = self.ep_mesh.size()
        capacity = len(x) * min(self.top_k, self.num_experts // ranks)  # No routing needs more.
        percent = environment.integer("TORCH_PJRT_EXPERT_CAPACITY_PERCENT", 100 * ranks, 100, 10**6)
        capacity = min(capacity, -(-len(tokens) * percent // (100 * ranks)))
        routing = ExpertRouting(counts, len(tokens), self.ep_mesh.get_group(), capacity=capacity)
        return routing.dispatch(tokens), routing.counts, routed(routing, **vars(order))

    @around(owner, "combine")
    def _(original: Any, self: Any, results: torch.Tensor, order: Any, x: torch.Tensor) -> Any:
        if not hasattr(order, "routing"):
            return original(self, results, order, x)
        return local.combine(self, order.routing.combine(results), order, x)


PATCHES = {"torchtitan.models.common.token_dispatcher": _route_on_the_device}
