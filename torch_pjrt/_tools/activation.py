"""Switches on the tool that the `torch-pjrt` command asked for, in each process of the script."""

import json
import os

from torch_pjrt import _cuda
from torch_pjrt._base import tool_request
from torch_pjrt._cuda import substitutions
from torch_pjrt._substitutes.flash_attn import supply


def activate() -> None:
    request = json.loads(os.environ[tool_request.VARIABLE])
    _cuda.translate()
    substitutions.supplied.update(request["supplied"])
    supply.install()
    if request["tool"] == "check":
        from torch_pjrt._tools.check import observer

        observer.start(request)
    elif request["tool"] == "plan":
        from torch_pjrt._tools.plan.recorder import PlanRecorder

        PlanRecorder(request)
