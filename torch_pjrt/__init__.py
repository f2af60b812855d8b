"""A native PyTorch backend for TPUs, over StableHLO and PJRT.

`import torch` loads this package, and the device is then used through `torch.tpu`.
"""

from torch_pjrt._export import export, load
from torch_pjrt._kernels import jax_op, stablehlo_op
from torch_pjrt._register import register

__all__ = ["export", "jax_op", "load", "register", "stablehlo_op"]
