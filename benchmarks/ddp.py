"""Times the gpt workload under DDP, on "tpu" and on the CPU with gloo, taking turns.

torchrun --nproc-per-node 2 -m benchmarks.ddp
"""

import statistics

import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel

from benchmarks.contender import timed
from benchmarks.workloads import WORKLOADS, gpt_in

ROUNDS = 5


def main() -> None:
    transformers.logging.set_verbosity_error()
    dist.init_process_group()
    torch.manual_seed(dist.get_rank())
    workload = WORKLOADS["gpt"]
    steps = {device: gpt_in(DistributedDataParallel, device) for device in ("tpu", "cpu")}

    def median(device: str, count: int) -> float:
        dist.barrier()
        return statistics.median(timed(steps[device], device) for _ in range(count))

    for device in steps:
        median(device, workload.warm_up_steps)
    rounds = [[median(device, workload.timed_steps) for device in steps] for _ in range(ROUNDS)]
    if dist.get_rank() == 0:
        ours, theirs = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        ratio = statistics.median(a / b for a, b in rounds)
        print(f"torch-pjrt {ours:.0f} ms, CPU eager with gloo {theirs:.0f} ms, ratio {ratio:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
