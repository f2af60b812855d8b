"""Gathers the settings of docs/settings.md for the core."""

import os
from pathlib import Path

from torch_pjrt import _C, _environment, _platform
from torch_pjrt._distributed import job
from torch_pjrt._targets import parse_target, topology


def read_settings(platform: _platform.Platform, small_bytes: int | None) -> _C.Settings:
    """With `small_bytes`, for a dry run."""
    count, _ = _platform.devices()  # Raises for a bad count, which registering passed over.
    settings = _C.Settings()
    settings.dry_run, settings.small_bytes = small_bytes is not None, small_bytes or 0
    if platform.name in ("tpu", "cpu"):
        own = job.current()
        settings.slice_size = own.size if own else _platform.chip_count() or count
    settings.platform = platform.name
    settings.plugin_path = os.fsencode(platform.plugin)
    if platform.name == "tpu" and _platform.chip_count() == 1 and not job.current():
        settings.slice_name = topology(_platform.generation(), ())
    if platform.name == "cuda":
        # By default the plugin takes three quarters of the GPU at once.
        settings.add_client_option("preallocate", False)
    settings.launch_blocking = _environment.flag("TORCH_PJRT_LAUNCH_BLOCKING")
    settings.padding = _environment.flag("TORCH_PJRT_PADDING", default=True)
    fallback = _environment.choice("TORCH_PJRT_FALLBACK", ("warn", "error"))
    settings.fallback_is_error = fallback == "error"

    settings.cache_bytes = _environment.cache_bytes()
    if settings.cache_bytes:
        settings.cache_folder = os.fsencode(_environment.cache_folder())

    if names := _environment.text("TORCH_PJRT_CHECK_TARGET"):
        targets = [parse_target(name.strip()) for name in names.split(",")]
        settings.targets = [_C.Target(t.name, t.topology, t.chips_per_host) for t in targets]
        if settings.dry_run:
            settings.slice_size, settings.slice_name = targets[0].devices, targets[0].topology
        settings.libtpu_path = os.fsencode(_platform.find_libtpu())
        settings.target_compiler_path = os.fsencode(Path(_C.__file__).with_name("_target_compiler"))
    return settings
