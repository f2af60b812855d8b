"""A backend for bitsandbytes, which finds it by an entry point.

Its default kernels serve the other ops. These replace the ones that read the device, or that call
`torch.compile` for each shape.
"""

import sys

import torch


def register() -> None:
    if torch._C._get_privateuse1_backend_name() != "tpu":
        return
    from torch_pjrt._substitutes.bitsandbytes import optimizers, weights

    sys.modules["bitsandbytes"].supported_torch_devices.add("tpu")
    weights.register()
    optimizers.register()
