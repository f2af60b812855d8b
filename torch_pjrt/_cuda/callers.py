"""PyTorch's own code must hear the truth: Dynamo crashes if it believes in an absent GPU."""

import sys

_TRUTHFUL = {"torch", "functorch", "torch_pjrt"}


def expects_cuda() -> bool:
    """Of the code that called the function that asks."""
    try:
        module = sys._getframe(2).f_globals.get("__name__")
    except ValueError:
        return False
    return isinstance(module, str) and module.partition(".")[0] not in _TRUTHFUL
