"""PyTorch's own code must hear the truth: Dynamo crashes if it believes in an absent GPU."""

import sys

from torch_pjrt._user_code import is_users

_TRUTHFUL = {"torch", "functorch", "torch_pjrt"}


def expects_cuda() -> bool:
    """Of the code that called the function that asks."""
    try:
        module = sys._getframe(2).f_globals.get("__name__")
    except ValueError:
        return False
    return isinstance(module, str) and module.partition(".")[0] not in _TRUTHFUL


def is_users_call() -> bool:
    """Whether the user's own code, and no library, called the function that asks."""
    try:
        return is_users(sys._getframe(2).f_code.co_filename)
    except ValueError:
        return False
