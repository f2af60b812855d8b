"""When and how the "tpu" device is added to PyTorch. Nothing here opens a plugin."""

import atexit
import logging
import os
import sys

from torch_pjrt._base import build, tool_request
from torch_pjrt._platform import discovery

_FREE_SLOT = "privateuseone"

log = logging.getLogger("torch_pjrt")


def autoload() -> None:
    """Called by `import torch`, which an exception here would break."""
    if os.environ.get(tool_request.VARIABLE):  # Without its tool, the script must not go on.
        register()
        from torch_pjrt._tools.activation import activate

        activate()
        return
    try:
        if (
            os.environ.get("TORCH_PJRT_PLATFORM")
            or discovery.count_chips()
            or not _has_other_accelerator()
        ):
            register()
    except Exception as error:
        log.warning('torch-pjrt: the "tpu" device is not available: %s', error)


def register() -> None:
    """Adds the "tpu" device to PyTorch. It may be called again, and cannot be undone.

    `import torch` does this unless the machine has another accelerator and no TPU. Afterwards
    `torch.accelerator` means "tpu", and a backward pass on CUDA fails.
    """
    import torch

    taken_by = torch._C._get_privateuse1_backend_name()
    if taken_by != _FREE_SLOT:
        if getattr(getattr(torch, "tpu", None), "__name__", None) == "torch_pjrt._device":
            return
        raise RuntimeError(f"PyTorch has room for one added device, and {taken_by!r} has taken it")

    build.check_torch(torch.__version__)
    from torch_pjrt import _adapters, _compile, _device, _kernels
    from torch_pjrt._base import _C
    from torch_pjrt._device import _autocast, _graphs, _profiling, _state
    from torch_pjrt._distributed import data_parallel

    if not discovery.count_chips():
        # Else libtpu, whoever loads it, keeps calling the cloud metadata address.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    _C.set_devices(*discovery.registered_devices())
    torch.utils.rename_privateuse1_backend("tpu")
    torch._register_device_module("tpu", _device)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    # Python handles signals on its main thread alone, so a backward pass on autograd's thread for
    # the device could not be interrupted. That thread gains nothing, since ops are only recorded.
    torch.autograd.set_multithreading_enabled(False)
    _state.before_opening.append(_kernels.offer_pallas_kernels)
    _autocast.install()
    _compile.install()
    _graphs.install()
    _profiling.install()
    data_parallel.install()
    if torch.distributed.is_available():
        from torch_pjrt._distributed import group, ring_attention, sparse

        group.install()
        ring_attention.install()
        sparse.install()
        # These two rest on PyTorch's private code, so any other release keeps its flat buffers.
        if torch.__version__.startswith(("2.13.", "2.14.")):
            from torch_pjrt._distributed import ddp, fsdp

            ddp.install()
            fsdp.install()
    _adapters.install()
    atexit.register(_shut_down)


def _has_other_accelerator() -> bool:
    import torch

    if torch._C._get_privateuse1_backend_name() != _FREE_SLOT:
        return True
    # Unlike is_available(), CUDA's count does not start its driver, which would break forking.
    return torch.cuda.device_count() > 0 or torch.xpu.device_count() > 0


def _shut_down() -> None:
    from torch_pjrt._base import _C

    for error in _C.shut_down(isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)):
        log.error("torch-pjrt: work that nothing waited for failed: %s", error)
