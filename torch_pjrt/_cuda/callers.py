"""Finds the code that asks about the device.

PyTorch's own code must be told "tpu", because Dynamo crashes if it believes in an absent GPU.
"""

import functools
import linecache
import re
import sys
from typing import Any, NamedTuple

from torch_pjrt._base.user_code import is_user_file
from torch_pjrt._cuda.libraries import KNOWN

_OWN_PACKAGES = {"torch", "functorch", "torch_pjrt"}
_OWN_PACKAGES |= {name for name, library in KNOWN.items() if library.knows_device}

# Where Dynamo computes a constant for the code that it traces, by module and function.
_FOLDING = {
    "torch._dynamo.variables.builtin": None,  # All of the module.
    "torch._dynamo.variables.constant": None,
    "torch._dynamo.variables.misc": {"create"},
    "torch._dynamo.variables.object_protocol": {"python_constant_richcompare_impl"},
    "torch._dynamo.variables.tensor": {"method_attr_is_cuda", "method_type"},
    "torch._dynamo.variables.torch": {"call_function"},
}


class _Caller(NamedTuple):
    package: str
    file: str


def expects_cuda() -> bool:
    return _caller() is not None


def is_user_call() -> bool:
    """Whether the user's own code asks, and no library."""
    caller = _caller()
    return caller is not None and is_user_file(caller.file)


def expected_name() -> str | None:
    """What the asking code calls the device. None for PyTorch's code and our own."""
    caller = _caller()
    return None if caller is None else _name_in(caller)


@functools.cache
def _name_in(caller: _Caller) -> str:
    """A string hashes as only one name, so code that knows the device keeps its true one.

    Given "cuda", transformers would load CUDA's kernels, and compile with a backend of that name.
    """
    if not is_user_file(caller.file):
        library = KNOWN.get(caller.package)
        return "tpu" if library and library.status in ("adapted", "works") else "cuda"
    source = "".join(linecache.getlines(caller.file))
    is_ported = re.search("[\"'](tpu|neuron)[\"':]", source) and not re.search("[\"']cuda", source)
    return "tpu" if is_ported else "cuda"


def _caller() -> _Caller | None:
    """None for PyTorch's code and our own. Frames that only forward the call are skipped."""
    frame: Any = sys._getframe()
    while _only_forwards(_module(frame), frame.f_code.co_name):
        if frame.f_back is None:  # The function is a thread's target, or C++ has called it.
            break
        frame = frame.f_back
    module = _module(frame)
    if module in _FOLDING and frame.f_code.co_name in (_FOLDING[module] or [frame.f_code.co_name]):
        frame = _traced_frame() or frame
    package = _module(frame).partition(".")[0]
    return None if package in _OWN_PACKAGES else _Caller(package, frame.f_code.co_filename)


def _module(frame: Any) -> str:
    return str(frame.f_globals.get("__name__") or "")


@functools.cache
def _only_forwards(module: str, function: str) -> bool:
    """The standard library, code with no module, our wrappers, and `is_cuda` of a storage."""
    package = module.partition(".")[0]
    if package == "torch":
        return function == "is_cuda"
    is_wrapper = module.startswith(("torch_pjrt._cuda.", "torch_pjrt._base.patching"))
    return is_wrapper or not module or package in sys.stdlib_module_names


def _traced_frame() -> Any:
    """Dynamo's interpreter of the innermost function, which has a frame's globals and code."""
    root = getattr(sys.modules["torch._dynamo.symbolic_convert"].tls, "current_tx", None)
    return None if root is None else root.output.current_tx
