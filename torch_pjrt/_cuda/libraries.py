"""What is known of machine-learning libraries on the device."""

import sys
from importlib import metadata
from typing import NamedTuple


class Library(NamedTuple):
    status: str  # "works", "adapted", "unsupported" or "untested"
    note: str = ""
    needs_cuda: bool = False
    knows_device: bool = False  # It must never be told of a GPU, even under `run`.


def _cuda_only(alternative: str) -> Library:
    return Library("unsupported", alternative, needs_cuda=True)


_KERNELS = _cuda_only(
    "write the kernel in PyTorch or Triton, or in JAX or Pallas with torch_pjrt.jax_op"
)
_ATTENTION = _cuda_only("use torch.nn.functional.scaled_dot_product_attention")
_WORKING = "datasets diffusers sentence_transformers torch torchao"
_ADAPTED = "accelerate peft safetensors torchtitan transformers"
_UNTESTED = "einops timm torchaudio torchmetrics"
_LIGHTNING = Library("adapted", "for FSDP, use ModelParallelStrategy")

KNOWN = {
    **dict.fromkeys(_WORKING.split(), Library("works")),
    **dict.fromkeys(_ADAPTED.split(), Library("adapted")),
    **dict.fromkeys(_UNTESTED.split(), Library("untested")),
    **dict.fromkeys(("lightning", "lightning_fabric", "pytorch_lightning"), _LIGHTNING),
    "torchvision": Library("adapted", "nms, roi_align and deform_conv2d are lowered"),
    "torch_geometric": Library("works", "GCN, GraphSAGE, GAT and GIN have been run"),
    "trl": Library("works", "SFT and GRPO have been run"),
    "numpy": Library("works", "it runs on the host"),
    "apex": _cuda_only("use torch.amp and torch.optim"),
    "bitsandbytes": Library("works", "through our backend; nothing is paged", knows_device=True),
    "cupy": _cuda_only("use PyTorch's ops"),
    "deepspeed": _cuda_only("use FSDP2, torch.distributed.fsdp.fully_shard"),
    "flash_attn": Library(
        "adapted", "pass --supply flash_attn for our own, or use scaled_dot_product_attention"
    ),
    "flash_attn_interface": _ATTENTION,
    "liger_kernel": Library("adapted", "its commonest ops become plain ones"),
    "pycuda": _KERNELS,
    "transformer_engine": _cuda_only("use torch.nn layers in bfloat16"),
    "triton": Library("adapted", "kernels are translated, and are slower than plain ops"),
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
