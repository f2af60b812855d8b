"""Gathers the settings of docs/reference/settings.md for the core."""

import os
from dataclasses import dataclass

from torch_pjrt._base import _C, build, environment
from torch_pjrt._platform import (
    cache_folder,
    discovery,
    job,
    neuron,
    nvidia,
    plugin_options,
    tpu_slice,
)
from torch_pjrt._platform.targets import parse_target, slice_name


@dataclass(frozen=True)
class JournalSettings:
    """What `check` and `plan` ask of the core."""

    small_bytes: int | None = None  # With it, a dry run, which computes no larger value.
    platforms: tuple[str, ...] = ()  # Each op is also lowered for these.
    ranks: int = 0  # Of the job that a dry run acts as one of.


def read_settings(platform: discovery.Platform, journal: JournalSettings | None) -> _C.Settings:
    count, _ = discovery.devices()  # Raises for a bad count, which registering passed over.
    settings = _C.Settings()
    settings.journal, journal = journal is not None, journal or JournalSettings()
    settings.dry_run, settings.small_bytes = (
        journal.small_bytes is not None,
        journal.small_bytes or 0,
    )
    if platform.name in ("tpu", "cpu"):
        own = job.current()
        settings.slice_size = own.size if own else discovery.chip_count() or count
        settings.slice_number = tpu_slice.own_number()
    settings.platform = platform.name
    settings.plugin_path = os.fsencode(platform.plugin)
    _prepare_platform(platform.name, settings)
    settings.launch_blocking = environment.flag("TORCH_PJRT_LAUNCH_BLOCKING")
    settings.padding = environment.flag("TORCH_PJRT_PADDING", default=True)
    fallback = environment.choice("TORCH_PJRT_FALLBACK", ("warn", "error"))
    settings.fallback_is_error = fallback == "error"

    settings.max_programs = environment.integer("TORCH_PJRT_MAX_PROGRAMS", 2048, 1, 1 << 20)
    _read_cache(settings)

    platforms = {*journal.platforms}
    settings.slice_size = journal.ranks or settings.slice_size
    if names := environment.text("TORCH_PJRT_CHECK_TARGET"):
        platforms.add("tpu")
        targets = [parse_target(name.strip()) for name in names.split(",")]
        settings.targets = [_C.Target(t.name, t.topology, t.chips_per_host) for t in targets]
        if settings.dry_run:
            settings.slice_size, settings.slice_name = targets[0].devices, targets[0].topology
        settings.libtpu_path = os.fsencode(discovery.find_libtpu())
        settings.target_compiler_path = os.fsencode(build.file("_target_compiler"))
    for name in sorted(platforms):
        settings.lower_for(name)

    subgroups = environment.choice("TORCH_PJRT_SUBGROUPS", ("slice", "members", "host"))
    if subgroups == "members":
        settings.slice_size = 0
    _C.set_switches(
        allows_excess_precision=environment.flag("TORCH_PJRT_EXCESS_PRECISION"),
        narrows_int64=platform.name == "neuron" and neuron.narrows_int64(),
        subgroups_use_host=subgroups == "host" and not settings.dry_run,
    )
    return settings


def _prepare_platform(name: str, settings: _C.Settings) -> None:
    options: dict[str, plugin_options.Value] = {}
    if name == "tpu" and not job.current():
        os.environ.update(tpu_slice.variables_alone())
        if discovery.chip_count() == 1:
            settings.slice_name = slice_name(discovery.generation(), ())
    elif name == "cuda":
        nvidia.load_libraries()
        # By default the plugin takes three quarters of the GPU at once, and never more.
        options = {"preallocate": False, "memory_fraction": 0.9}
    given = plugin_options.parse(environment.text(plugin_options.VARIABLE))
    for option, value in {**options, **given}.items():
        settings.add_client_option(option, value)
    settings.compiler_settings = ascii([given, neuron.prepare() if name == "neuron" else ""])


def _read_cache(settings: _C.Settings) -> None:
    settings.cache_bytes = environment.cache_bytes()
    settings.cache_is_shared = environment.flag("TORCH_PJRT_CACHE_SHARED")
    if not settings.cache_bytes:
        return
    folder = environment.cache_folder()
    if cache_folder.is_trusted(folder):
        settings.cache_folder = os.fsencode(folder)
