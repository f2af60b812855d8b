"""What is known of machine-learning libraries on the device."""

import sys
from importlib import metadata
from typing import NamedTuple


class Library(NamedTuple):
    status: str  # "works", "adapted", "unsupported" or "untested"
    note: str = ""
    needs_cuda: bool = False


def _cuda_only(alternative: str) -> Library:
    return Library("unsupported", alternative, needs_cuda=True)


_KERNELS = _cuda_only("write the kernel in PyTorch, or in JAX or Pallas with torch_pjrt.jax_op")
_ATTENTION = _cuda_only("use torch.nn.functional.scaled_dot_product_attention")
_WORKING = "diffusers sentence_transformers torch torchao"
_ADAPTED = "accelerate peft safetensors torchtitan transformers"
_UNTESTED = "datasets einops timm torchaudio torchmetrics torchvision trl"
_LIGHTNING = Library("adapted", "for FSDP, use ModelParallelStrategy")

KNOWN = {
    **dict.fromkeys(_WORKING.split(), Library("works")),
    **dict.fromkeys(_ADAPTED.split(), Library("adapted")),
    **dict.fromkeys(_UNTESTED.split(), Library("untested")),
    **dict.fromkeys(("lightning", "lightning_fabric", "pytorch_lightning"), _LIGHTNING),
    "numpy": Library("works", "it runs on the host"),
    "apex": _cuda_only("use torch.amp and torch.optim"),
    "bitsandbytes": _cuda_only("use bfloat16 weights and torch.optim, with FSDP2 for memory"),
    "cupy": _cuda_only("use PyTorch's ops"),
    "deepspeed": _cuda_only("use FSDP2, torch.distributed.fsdp.fully_shard"),
    "flash_attn": _ATTENTION,
    "flash_attn_interface": _ATTENTION,
    "liger_kernel": _cuda_only("use the plain layers, which XLA fuses"),
    "pycuda": _KERNELS,
    "transformer_engine": _cuda_only("use torch.nn layers in bfloat16"),
    "triton": _KERNELS,
    "xformers": _ATTENTION,
    "torch_xla": Library("unsupported", 'use the device "tpu", and drop the step markers'),
    "vllm": Library("adapted", "release 0.36.0, through our plugin"),
}


def describe(imported: set[str]) -> list[dict[str, str]]:
    """Of the user's imports: the known ones, and any other that depends on torch."""
    owners, rows = metadata.packages_distributions(), []
    for name in sorted(imported - sys.stdlib_module_names - {"torch_pjrt"}):
        owner = metadata.distribution(owners[name][0]) if name in owners else None
        uses_torch = owner and any(need.startswith("torch") for need in owner.requires or ())
        if library := KNOWN.get(name, Library("untested") if uses_torch else None):
            version = owner.version if owner else "not installed"
            rows.append(
                {"name": name, "version": version, "status": library.status, "note": library.note}
            )
    return rows
