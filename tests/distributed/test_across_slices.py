"""Two slices of two ranks, against one process."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.conformance.job import QUICK_XLA_FLAGS
from tests.distributed.launch import LOOPBACK, free_port, run_together

# It prints what its network card sent during the steps, over the bytes of their gradients.
RANK = """
    import json, os, pathlib, pytest, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from tests.distributed import training as t

    def sent():
        lines = pathlib.Path("/proc/self/net/dev").read_text().splitlines()
        rows = {name.strip(): row for name, _, row in (line.partition(":") for line in lines)}
        return int(rows[os.environ["GLOO_SOCKET_IFNAME"]].split()[8])

    def network():
        return t.filled(nn.Sequential(nn.Linear(7, 701), nn.Linear(701, 1001), nn.Linear(1001, 7)))

    dist.init_process_group()
    mesh = init_device_mesh("tpu", (2, 2), mesh_dim_names=("replicas", "shards"))
    reference, ratios = network(), []
    t.fit(reference, t.sgd(reference), range(3), "cpu")
    for model in (t.replicated(network()), t.sharded(network(), mesh=mesh)):
        dist.barrier()
        before = sent()
        t.fit(model, t.sgd(model), range(3), share=(dist.get_rank(), 4))
        torch.tpu.synchronize(), dist.barrier()
        ratios.append((sent() - before) / (3 * sum(x.nbytes for x in reference.parameters())))
        t.assert_same_weights(model, reference)

    x, group = torch.ones(4, device="tpu"), mesh["replicas"].get_group()
    with pytest.raises(NotImplementedError, match=r'"mesh_replicas" .* crosses the slices .0, 1.'):
        dist.reduce_scatter_tensor(x[:2], x, group=group)
    three = dist.new_group([0, 1, 2])
    if dist.get_rank() < 3:
        with pytest.raises(NotImplementedError, match="equally many ranks in each"):
            dist.all_reduce(x, group=three)
    dist.barrier()
    os.write(1, f"{json.dumps(ratios)}\\n".encode())  # One write, since ranks share the pipe.
"""
# The first namespace is this script's. A process that only waits holds the second.
TWO_NAMESPACES = """
    set -eu
    unshare --net sleep 900 & holder=$!
    trap 'kill $holder' EXIT
    until [[ $(readlink /proc/$holder/ns/net) != $(readlink /proc/$$/ns/net) ]]; do sleep 0.1; done
    enter=("" "nsenter --net=/proc/$holder/ns/net")
    ip link add card0 type veth peer name card1 netns $holder
    for slice in 0 1; do
      ${enter[slice]} ip address add 192.0.2.$((slice + 1))/24 dev card$slice
      for card in lo card$slice; do ${enter[slice]} ip link set $card up; done
    done
    for rank in 0 1 2 3; do
      slice=$((rank / 2))
      MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 RANK=$rank \\
        LOCAL_RANK=$((rank % 2)) MEGASCALE_SLICE_ID=$slice GLOO_SOCKET_IFNAME=card$slice \\
        ${enter[slice]} "$@" & ranks[rank]=$!
    done
    for rank in "${ranks[@]}"; do wait $rank; done
"""


@pytest.mark.slow
def test_each_gradient_byte_crosses_once_in_each_direction(monkeypatch):
    isolated = ["unshare", "--map-root-user", "--net"]
    if subprocess.run([*isolated, "ip", "link", "add", "type", "veth"]).returncode != 0:
        pytest.skip("this host gives no network namespaces with a link between them")
    monkeypatch.setenv("XLA_FLAGS", QUICK_XLA_FLAGS)
    command = [*isolated, "bash", "-c", TWO_NAMESPACES, "-", sys.executable, "-c"]
    done = subprocess.run(
        [*command, textwrap.dedent(RANK)], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    ratios = [ratio for line in done.stdout.splitlines() for ratio in json.loads(line)]
    assert len(ratios) == 8 and all(1 <= ratio < 1.05 for ratio in ratios), ratios


def test_ddp_and_hsdp_match_one_process_and_other_groups_are_refused():
    shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": free_port(), "XLA_FLAGS": QUICK_XLA_FLAGS}
    shared.update(WORLD_SIZE=4, LOCAL_WORLD_SIZE=2)
    places = [{"RANK": r, "LOCAL_RANK": r % 2, "MEGASCALE_SLICE_ID": r // 2} for r in range(4)]
    commands = [(["-c", textwrap.dedent(RANK)], shared | place) for place in places]
    for status, output in run_together(commands):
        assert status == 0, output
