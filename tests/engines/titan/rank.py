"""One rank of torchtitan's own trainer, which also writes each step's loss and counters to a file.

With no "tpu" device it is the reference, for which torchtitan must be taught to run on the CPU.
"""

import json
import os
import signal
import types

import torch
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention.flex_attention import create_mask


def attend_on_cpu(q, k, v, *, block_mask, scale, enable_gqa, **_):
    """PyTorch has no gradient for flex attention on the CPU."""
    mask = create_mask(block_mask.mask_mod, len(q), 1, q.size(2), k.size(2), "cpu")
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=enable_gqa), None


def use_the_cpu():
    from torchtitan.tools import utils

    os.environ["LOCAL_RANK"] = "0"
    utils.device_type, utils.device_module = "cpu", torch.cpu
    torch.cpu.get_device_name = lambda *_: "cpu"
    torch.cpu.get_device_properties = lambda *_: types.SimpleNamespace(total_memory=1 << 30)
    for name in ("memory_stats", "reset_peak_memory_stats", "empty_cache"):
        setattr(torch.cpu, name, lambda *_: {})
    torch.distributed.tensor._random.manual_seed = lambda *_: None
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_for_gloo(module, factor):
        module.set_force_sum_reduction_for_comms(True)
        set_factor(module, factor)

    FSDPModule.set_gradient_divide_factor = set_factor_for_gloo

    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common.attention import FlexAttention

    distributed.set_pg_timeouts = lambda **_: None
    FlexAttention.compiled_flex_attn = staticmethod(attend_on_cpu)


def main():
    import torch.distributed.tensor._random

    if not hasattr(torch, "tpu"):
        use_the_cpu()
    from torchtitan import train
    from torchtitan.components.metrics import MetricsProcessor

    log = MetricsProcessor.log

    def record(self, step, loss, *args, **kwargs):
        log(self, step, loss, *args, **kwargs)
        counters = torch.tpu.counters() if hasattr(torch, "tpu") else {}
        with open(f"{os.environ['RECORDS']}.{os.environ['RANK']}", "a") as file:
            print(json.dumps({"step": step, "loss": loss, **counters}), file=file)
        if step == int(os.environ.get("KILLED_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)

    MetricsProcessor.log = record
    train.main()


if __name__ == "__main__":
    main()
