"""Starts the processes of a job, all on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import textwrap

from tests.conformance.job import QUICK_XLA_FLAGS
from tests.support import ROOT

LOOPBACK = "127.0.0.1"


def free_port():
    with socket.create_server((LOOPBACK, 0)) as server:
        return server.getsockname()[1]


def run_together(commands, timeout=900, python=sys.executable):
    """Each command is Python's arguments and its variables. Gives each one's status and output."""
    with contextlib.ExitStack() as stack:
        running = []
        for arguments, variables in commands:
            env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1, **variables}
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(
                [python, *map(str, arguments)],
                env={name: str(value) for name, value in env.items()},
                cwd=ROOT,
                stdout=log,
                stderr=log,
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            running.append((process, log))
        return [(p.wait(timeout), (log.seek(0), log.read())[1]) for p, log in running]


def torchrun(arguments, ranks, agents=1, env=None, **options):
    """Every rank compiles its own programs, so LLVM does not optimise them."""
    env = {"XLA_FLAGS": QUICK_XLA_FLAGS, **(env or {})}
    launcher = ["-m", "torch.distributed.run", f"--nnodes={agents}"]
    launcher += [f"--nproc-per-node={ranks // agents}", f"--local-addr={LOOPBACK}"]
    launcher += [f"--master-addr={LOOPBACK}", f"--master-port={free_port()}"]
    commands = [([*launcher, f"--node-rank={agent}", *arguments], env) for agent in range(agents)]
    return run_together(commands, **options)


def run_ranks(code, ranks, *arguments, env=None):
    """With torchrun's variables, but no launcher to end the others when one fails."""
    shared = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": free_port(), **(env or {})}
    shared.update(WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    return run_together(
        (["-c", textwrap.dedent(code), *arguments], {**shared, "RANK": rank, "LOCAL_RANK": rank})
        for rank in range(ranks)
    )
