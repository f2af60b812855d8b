"""What was compiled and why, and what ran on the CPU."""

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from torch_pjrt._base import _C


@dataclass(frozen=True)
class Program:
    """A program that was compiled, or loaded from the disk cache."""

    name: str
    line: str
    library_line: str
    reason: str
    seconds: float
    from_disk: bool
    ops: list[str] = field(repr=False)
    _logged: _C.LoggedProgram = field(repr=False, compare=False)

    def stablehlo(self, *, target: bool = False) -> str:
        """What the compiler was given; with `target`, the first of TORCH_PJRT_CHECK_TARGET."""
        return self._logged.text(target)

    def hlo(self, *, target: bool = False) -> str:
        """What the compiler makes of it. This compiles it again."""
        with tempfile.TemporaryDirectory(prefix="torch-pjrt-") as folder:
            self._logged.dump(target, os.fsencode(folder))
            found = sorted(Path(folder).glob(f"*{self.name}*after_optimizations.txt"))
            if not found:
                raise RuntimeError("this plugin's compiler does not give its optimised HLO")
            return found[0].read_text(errors="replace")


def programs() -> list[Program]:
    """The latest 1,024 programs, oldest first. Pending work is not started."""
    _C.counters()  # Waits for the compiles that have begun.
    return [Program(*logged.describe(), logged) for logged in _C.logged_programs()]


def fallbacks() -> dict[str, int]:
    """The ops that ran on the CPU, with the number of calls of each."""
    return _C.fallback_counts()


_SYNC_DEBUG_MODES = ("default", "warn", "error")


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """With "warn" or 1, each read on the host warns. With "error" or 2, it raises."""
    if debug_mode not in (*_SYNC_DEBUG_MODES, 0, 1, 2):
        raise RuntimeError(
            f'set_sync_debug_mode takes "default", "warn", "error" or 0 to 2, got {debug_mode!r}'
        )
    is_name = isinstance(debug_mode, str)
    _C.set_sync_debug_mode(_SYNC_DEBUG_MODES.index(debug_mode) if is_name else int(debug_mode))


def get_sync_debug_mode() -> int:
    """What a read on the host does: 0 for nothing, 1 to warn and 2 to raise."""
    return _C.get_sync_debug_mode()
