"""Switches on the tool that the `torch-pjrt` command asked for, in each process of the script."""

import json
import os
from pathlib import Path
from typing import Any

VARIABLE = "_TORCH_PJRT_TOOL"
PRELOADED = "_cuda_names.so"


def activate() -> None:
    from torch_pjrt import _cuda

    request = json.loads(os.environ[VARIABLE])
    _cuda.translate()
    if request["tool"] == "check":
        from torch_pjrt._check import observer

        observer.start(request)
    elif request["tool"] == "plan":
        from torch_pjrt._plan.player import Player

        Player(request)


def report(request: dict[str, Any], contents: Any) -> None:
    """Leaves this process's results for the command."""
    Path(request["folder"], f"{os.getpid()}.json").write_text(json.dumps(contents))
