"""Opens the platform at first use."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator

from torch_pjrt._base import _C
from torch_pjrt._device import (
    _adam,
    _control_flow,
    _decompositions,
    _flex_attention,
    _nested,
    _packed_attention,
    _paged_attention,
    _printing,
    _recurrent,
    _sequences,
    _sharing,
    _sparse,
)
from torch_pjrt._platform import discovery, job, joining
from torch_pjrt._platform.settings import JournalSettings, read_settings

log = logging.getLogger("torch_pjrt")

# Higher layers add functions here. One that raises RuntimeError keeps the platform from opening.
before_opening: list[Callable[[], None]] = []

_lock = threading.Lock()
_platform_name: str | None = None
_failure: str | None = None
_has_joined = False
_journal: JournalSettings | None = None


def init() -> None:
    """Opens the platform. The first use of the device does this by itself."""
    global _platform_name, _failure
    if _platform_name:
        return
    with _lock:
        if _platform_name:
            return
        # The cause may have passed, as when another process held the chip. But a job joins once.
        if _failure is None or not _has_joined:
            try:
                platform, _failure = _open(), None
            except RuntimeError as error:
                _failure = f'cannot open the "tpu" device: {error}'
        if _failure is not None:
            raise RuntimeError(_failure)
        _decompositions.register()
        _adam.install()
        _control_flow.register()
        _flex_attention.register()
        _packed_attention.register()
        _paged_attention.register()
        _recurrent.register()
        _sequences.register()
        _nested.register()
        _sparse.register()
        _sharing.install()
        _printing.install()
        _platform_name = platform.name
    if _platform_name == "cpu" and not is_dry_run():
        log.warning('torch-pjrt: the "tpu" device is running on XLA\'s CPU plugin, not on a TPU')


@contextlib.contextmanager
def _without_info_logs() -> Iterator[None]:
    """XLA's CPU plugin reads this as it loads. It would log the options that it is given."""
    name = "TF_CPP_MIN_LOG_LEVEL"
    is_ours = name not in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[name]


def _open() -> discovery.Platform:
    global _has_joined
    platform = discovery.find_platform()
    settings = read_settings(platform, _journal)
    for read_own_settings in before_opening:
        read_own_settings()
    with _without_info_logs() if platform.name == "cpu" else contextlib.nullcontext():
        if (own := job.current()) and not is_dry_run():
            _has_joined = True
            joining.join(own, settings)
        else:
            _C.open(settings)
    return platform


def keep_journal(
    small_bytes: int | None = None, platforms: tuple[str, ...] = (), ranks: int = 0
) -> None:
    global _journal
    if _platform_name:
        raise RuntimeError("a journal must begin before the device is first used")
    _journal = JournalSettings(small_bytes, platforms, ranks)


def is_dry_run() -> bool:
    return _journal is not None and _journal.small_bytes is not None


def platform_name() -> str | None:
    init()
    return _platform_name


def is_initialized() -> bool:
    """Whether this process has opened the platform."""
    return _platform_name is not None and not _C.is_in_bad_fork()


def is_available() -> bool:
    """Whether there are chips, or a plugin that has not failed. It opens nothing."""
    # With chips present, a script must meet the error, and not quietly choose the CPU.
    if _platform_name or discovery.wants_chips():
        return True
    try:
        discovery.find_platform()
    except RuntimeError:
        return False
    return _failure is None


def device_count() -> int:
    """How many devices there are. It opens nothing."""
    return _C.device_count() if is_available() else 0


def counters() -> dict[str, int]:
    """Running totals for this process; docs/reference/device.md lists them."""
    return _C.counters()
