"""The commands `info` and `cache`."""

import argparse
import platform
import re
from importlib import metadata
from pathlib import Path

from torch_pjrt import _environment, _platform, _register
from torch_pjrt._cli.display import show_table, size


def declare_info(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(act=_info)


def declare_cache(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=["show", "clear"], default="show")
    parser.set_defaults(act=_cache)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def versions() -> list[tuple[str, str]]:
    packages = [
        "torch-pjrt",
        "torch",
        "xla-cpu-pjrt",
        "libtpu",
        "jax-cuda13-pjrt",
        "libneuronxla",
        "jax",
    ]
    return [("Python", platform.python_version()), *((name, _version(name)) for name in packages)]


def _info(_: argparse.Namespace) -> int:
    import torch

    show_table("Versions", ["", ""], versions())
    _show_cache()
    _register.register()
    found, tpu = _platform.find_platform(), torch.get_device_module("tpu")
    show_table("Platform", ["", ""], [("Name", found.name), ("Plugin", found.plugin)])
    devices = map(tpu.get_device_properties, range(tpu.device_count()))
    rows_of_devices = [(f"tpu:{i}", d.name, size(d.total_memory)) for i, d in enumerate(devices)]
    show_table("Devices", ["Device", "Kind", "Memory"], rows_of_devices)
    return 0


def _entries() -> list[Path]:
    """The folder may hold files that are not ours."""
    files = Path(_environment.cache_folder()).glob("*.pjrt*")
    return [file for file in files if re.fullmatch(r"[0-9a-f]{16}\.pjrt(\.\w{6})?", file.name)]


def _show_cache() -> None:
    entries, limit = _entries(), _environment.cache_bytes()
    used = sum(file.stat().st_size for file in entries)
    rows = [("Folder", _environment.cache_folder()), ("Entries", len(entries))]
    rows += [("Size", size(used)), ("Limit", size(limit) if limit else "switched off")]
    show_table("Compilation cache", ["", ""], rows)


def _cache(options: argparse.Namespace) -> int:
    if options.action == "clear":
        for file in _entries():
            file.unlink(missing_ok=True)
    _show_cache()
    return 0
