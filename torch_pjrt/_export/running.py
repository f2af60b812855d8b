"""A loaded program, which is one op on the device."""

import hashlib
import json
import os
import weakref
from pathlib import Path
from typing import Any

import torch

from torch_pjrt._base import _C
from torch_pjrt._device._devices import index_of
from torch_pjrt._export import layout, trees
from torch_pjrt._export.varying import VaryingExported
from torch_pjrt._kernels.text import Text


class _Texts(dict[bool, _C.Module]):
    """By whether it is for a TPU."""


# By their hash, which keys the op's lowering.
_loaded: weakref.WeakValueDictionary[str, _Texts] = weakref.WeakValueDictionary()


def _provide(for_tpu: bool, arguments: list[Any]) -> _C.Module:
    return _loaded[arguments[0]][for_tpu]


_library = torch.library.Library("torch_pjrt", "FRAGMENT")
_library.define("_exported(str program, Tensor[] inputs) -> Tensor[]")
_C.register_kernel("torch_pjrt::_exported", _provide)


def load(path: str | os.PathLike[str], device: Any) -> "Exported | VaryingExported":
    folder = Path(path).expanduser()
    place, manifest = torch.device("tpu", index_of(device)), layout.read_manifest(folder)
    kind = Exported if manifest["version"] == layout.FIXED else VaryingExported
    return kind(folder, manifest, place)


class Exported:
    def __init__(self, folder: Path, manifest: dict[str, Any], device: torch.device) -> None:
        self._device, self._manifest = device, manifest
        try:
            self._arguments, self._keywords = manifest["inputs"]["tuple"]
            counts, checks = _counts(manifest), _checks(manifest)
            weights = dict(manifest["weights"])
        except (KeyError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise ValueError(f"load: {folder / layout.MANIFEST} is damaged: {error!r}") from None
        self._texts, self._digest = _read_texts(folder, manifest, checks, counts)
        self.weights = layout.read_weights(folder, weights, self._device)
        self._texts = _loaded.setdefault(self._digest, self._texts)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = trees.match(self._arguments, args, "args")
        given += trees.match(self._keywords, kwargs, "kwargs")
        for name, spec in self._manifest["weights"]:
            given += trees.match({"tensor": spec}, self.weights[name], f"weights[{name!r}]")
        with torch.no_grad(), torch.accelerator.device_index(self._device.index):
            inputs = [tensor.to(self._device) for tensor in given if tensor.numel()]
            if self._manifest["draws"]:
                inputs.append(torch.randint(2**43, (2,), device=self._device))
            results = iter(torch.ops.torch_pjrt._exported(self._digest, inputs))
            outputs = trees.build(self._manifest["outputs"], results, self._device)
            for position in self._manifest["written"]:
                given[position].copy_(next(results))
        return outputs


def _counts(manifest: dict[str, Any]) -> tuple[int, int]:
    """How many tensors @main takes and gives, without its checks'."""
    weights = {"dict": [[name, {"tensor": spec}] for name, spec in manifest["weights"]]}
    given, written = trees.specs({"list": [manifest["inputs"], weights]}), manifest["written"]
    if not set(written) <= set(range(len(given))) or any(type(p) is not int for p in written):
        raise ValueError(f"it has {len(given)} arguments, but writes {written}")
    taken, made = (
        sum(0 not in spec["shape"] for spec in specs)
        for specs in (given, trees.specs(manifest["outputs"]))
    )
    return taken + bool(manifest["draws"]), made + len(written)


def _checks(manifest: dict[str, Any]) -> dict[str, list[tuple[str, str]]]:
    listed = {layout.PORTABLE: manifest["checks"][layout.PORTABLE], **manifest["checks"]}
    json.dumps(listed, ensure_ascii=False).encode()  # Raises for half of a surrogate pair.
    return {family: [(str(a), str(b)) for a, b in pairs] for family, pairs in listed.items()}


def _check_fit(text: Text, counts: tuple[int, int], checks: int) -> None:
    found = len(text.parameters), len(text.results) - bool(checks)
    if found != counts:
        raise ValueError(
            f"it takes and gives {found} tensors, but {layout.MANIFEST} lists {counts}"
        )
    if checks and (text.results[-1].dtype, text.results[-1].dims) != ("int64", [2 * checks]):
        raise ValueError(f"it does not have the {checks} checks that {layout.MANIFEST} lists")


def _read_texts(
    folder: Path,
    manifest: dict[str, Any],
    checks: dict[str, list[tuple[str, str]]],
    counts: tuple[int, int],
) -> tuple[_Texts, str]:
    texts, digest = _Texts(), hashlib.sha256(json.dumps(checks).encode())
    modules: dict[str, _C.Module] = {}
    for for_tpu, wanted in ((False, _C.platform_kind()), (True, "tpu")):
        family = wanted if wanted in checks else layout.PORTABLE
        if family not in modules:
            source = layout.read_text(folder, family)
            digest.update(source.encode())
            try:
                text = Text(source)
                _check_fit(text, counts, len(checks[family]))
                layout.check_text(manifest, layout.program_name(family), source)
            except ValueError as error:
                raise ValueError(f"load: {folder / layout.program_name(family)}: {error}") from None
            modules[family] = text.module()
            for kind, message in checks[family]:
                modules[family].add_check(kind, message)
        texts[for_tpu] = modules[family]
    return texts, digest.hexdigest()
