"""torchvision defines its ops when it is imported, so their lowerings are registered then."""

from typing import Any

from torch_pjrt._base import _C

VERSIONS = ">=0.28,<0.30"


def _register_lowerings(_: Any) -> None:
    _C.register_lowerings_in("torchvision")


PATCHES = {"torchvision": _register_lowerings}
