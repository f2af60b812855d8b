"""The part of `check` that runs inside each of the script's processes."""

import contextlib
import sys
import traceback
from typing import Any

from torch_pjrt._base import tool_request
from torch_pjrt._base.user_code import is_user_file, user_line
from torch_pjrt._cuda import substitutions
from torch_pjrt._cuda.untranslatable import CudaOnlyError
from torch_pjrt._device import _state
from torch_pjrt._kernels.triton.ttir import UntranslatableError
from torch_pjrt._tools.check import findings
from torch_pjrt._tools.check.compare import Comparison
from torch_pjrt._tools.check.findings import Finding
from torch_pjrt._tools.device_model import DeviceModel
from torch_pjrt._tools.ending import at_the_end
from torch_pjrt._tools.journal import Journal


def start(request: dict[str, Any]) -> None:
    model = DeviceModel(**request["model"])
    _state.keep_journal(platforms=() if request["compares"] else (model.platform,))
    journal = Journal()
    comparison = Comparison() if request["compares"] else None
    if comparison:
        comparison.start()

    def finish(error: BaseException | None) -> None:
        found: list[Finding] = []
        if comparison:
            # The first run has reported any late error.
            with contextlib.suppress(RuntimeError, IndexError):
                comparison.compare()
            found += filter(None, [comparison.first])
        elif journal.entries():
            found += findings.fallbacks(journal)
            known = [*findings.limits(journal, request["generation"], model.platform)]
            if request["compiles"]:
                found += findings.refusals(journal, request["target"])
                found += [finding for finding in known if finding.kind != "refused"]
            else:
                found += [*known, *findings.oversized(journal, model)]
            found += findings.recompiles(journal)
            found += findings.stalls(journal)
            found += findings.copies(journal)
        frames = traceback.extract_tb(error.__traceback__) if error else []
        if isinstance(error, CudaOnlyError | UntranslatableError):
            found.append(Finding("cuda", error.line, error.message))
        elif any(is_user_file(frame.filename) for frame in frames):
            message = traceback.format_exception_only(error)[-1].strip()
            found.append(Finding("error", user_line(frames), message[:600]))
        # A script that failed is no longer among the modules.
        files: list[Any] = [frame.filename for frame in frames] + sys.argv[:1]
        files += [getattr(m, "__dict__", {}).get("__file__") for m in [*sys.modules.values()]]
        own = [f for f in files if isinstance(f, str) and f.endswith(".py") and is_user_file(f)]
        report = {
            "findings": found,
            "files": own,
            "used_device": _state.is_initialized(),
            "substitutions": substitutions.made,
            "triton_kernels": [] if comparison else findings.triton_kernels(journal, model),
        }
        tool_request.report(request, report)

    at_the_end(finish)
