"""The files of an exported program."""

import json
import os
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

FORMAT = "torch-pjrt export"
# The versions. A program of fixed sizes needs only the first, which earlier releases read too.
FIXED, VARYING = 1, 2
MANIFEST, WEIGHTS, GRAPH = "program.json", "weights.safetensors", "graph.json"
CHECKSUMS = "crc32"
PORTABLE = "other"
FAMILIES = (PORTABLE, "tpu", "cpu", "neuron")


def program_name(family: str) -> str:
    return "program.mlir" if family == PORTABLE else f"program.{family}.mlir"


def spec_of(tensor: torch.Tensor) -> dict[str, Any]:
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape)}


def describe(spec: dict[str, Any]) -> str:
    return f"{spec['dtype']}{spec['shape']}"


def _checksum_of_tensor(tensor: torch.Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def _checksum_of_text(text: str) -> int:
    """White space is left out, since editors and version control change it."""
    return zlib.crc32("".join(text.split()).encode())


def check_is_free(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"export: {folder} is a file, and an export is a folder")
    taken = [
        name
        for name in (MANIFEST, WEIGHTS, GRAPH, program_name(PORTABLE))
        if (folder / name).exists()
    ]
    if taken:
        try:
            read_manifest(folder)
        except (OSError, ValueError):
            raise FileExistsError(
                f"export: {folder} holds a {taken[0]} that is not part of an export that this "
                "version wrote; choose another folder"
            ) from None


def write(
    folder: Path,
    manifest: dict[str, Any],
    texts: dict[str, str],
    weights: dict[str, torch.Tensor],
    graph: dict[str, Any] | None,
) -> None:
    """An earlier export is replaced only once the new one is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as staging:
        # safetensors has no complex128.
        stored = {k: torch.view_as_real(w) if w.is_complex() else w for k, w in weights.items()}
        # The weights' checksums are in their own file, because users may replace it.
        sums = json.dumps({name: _checksum_of_tensor(weight) for name, weight in stored.items()})
        safetensors.torch.save_file(
            stored, Path(staging, WEIGHTS), {"format": "pt", CHECKSUMS: sums}
        )
        version = VARYING if graph else FIXED
        files = {program_name(k): f"// {FORMAT}, version {version}\n{t}" for k, t in texts.items()}
        files |= {GRAPH: json.dumps(graph, separators=(",", ":")) + "\n"} if graph else {}
        whole: dict[str, Any] = {"format": FORMAT, "version": version, **manifest, CHECKSUMS: {}}
        for name, text in files.items():
            Path(staging, name).write_text(text, "utf-8")
            whole[CHECKSUMS][name] = _checksum_of_text(text)
        Path(staging, MANIFEST).write_text(json.dumps(whole, indent=1) + "\n")
        for name in {GRAPH, *map(program_name, FAMILIES)} - set(files):
            (folder / name).unlink(missing_ok=True)
        mode = Path(staging, MANIFEST).stat().st_mode  # safetensors makes its file private.
        for name in (WEIGHTS, *files, MANIFEST):
            Path(staging, name).chmod(mode)
            os.replace(Path(staging, name), folder / name)


def _read(path: Path, parse: Callable[[Path], Any]) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"load: {path.parent} is not a whole export: it has no {path.name}")
    try:
        return parse(path)
    except (ValueError, RecursionError, safetensors.SafetensorError) as error:
        raise ValueError(f"load: cannot read {path}: {error}") from None


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = _read(folder / MANIFEST, lambda path: json.loads(path.read_bytes()))
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f"load: {folder / MANIFEST} was not written by torch_pjrt.export")
    if manifest.get("version") not in (FIXED, VARYING):
        raise ValueError(
            f"load: {folder} has format version {manifest.get('version')}, and this torch-pjrt "
            f"reads up to version {VARYING}; upgrade it"
        )
    return manifest


def read_text(folder: Path, family: str) -> str:
    return _read(folder / program_name(family), lambda path: path.read_text("utf-8-sig"))


def read_graph(folder: Path, manifest: dict[str, Any]) -> Any:
    def parse(path: Path) -> Any:
        text = path.read_text("utf-8-sig")
        check_text(manifest, GRAPH, text)
        return json.loads(text)

    return _read(folder / GRAPH, parse)


def check_text(manifest: dict[str, Any], name: str, text: str) -> None:
    sums = manifest.get(CHECKSUMS)
    if sums is not None and _listed(sums, name) != _checksum_of_text(text):
        raise ValueError(
            f"it is damaged: its checksum is not the one in {MANIFEST}. If you edited it, remove "
            f'"{CHECKSUMS}" from {MANIFEST}'
        )


def _listed(sums: Any, name: str) -> Any:
    return sums.get(name) if isinstance(sums, dict) else None


def read_weights(
    folder: Path, specs: dict[str, Any], device: torch.device
) -> dict[str, torch.Tensor]:
    weights = {}
    with _read(folder / WEIGHTS, lambda path: safetensors.safe_open(path, "pt")) as file:
        stored, metadata = set(file.keys()), file.metadata() or {}
        sums = _read(folder / WEIGHTS, lambda _: json.loads(metadata.get(CHECKSUMS, "null")))
        for name, spec in specs.items():
            if name not in stored:
                raise ValueError(f"load: {folder / WEIGHTS} has no tensor {name!r}")
            weight = file.get_tensor(name)
            if sums is not None and _listed(sums, name) != _checksum_of_tensor(weight):
                raise ValueError(
                    f"load: {folder / WEIGHTS} is damaged: {name!r} does not match its checksum. "
                    f'If you changed it, save the file without its "{CHECKSUMS}" metadata'
                )
            if spec["dtype"].startswith("complex") and weight.shape[-1:] == (2,):
                weight = torch.view_as_complex(weight)
            if spec_of(weight) != spec:
                raise ValueError(
                    f"load: the program takes {name!r} as {describe(spec)}, but "
                    f"{folder / WEIGHTS} holds {describe(spec_of(weight))}"
                )
            weights[name] = weight.to(device)
    return weights
