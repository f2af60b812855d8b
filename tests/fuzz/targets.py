"""Each parser, with inputs to start from and the errors by which it may refuse one."""

import contextlib
import os
import shutil
from pathlib import Path

from tests.support import ROOT

EXPORT = ROOT / "tests" / "tools" / "export_v1"


def text_of(data):
    return data.decode(errors="replace").replace("\0", "")


def stablehlo(folder):
    from torch_pjrt._kernels.text import Text

    def parse(data):
        with contextlib.suppress(ValueError):
            Text(text_of(data)).module()

    pretty = b"""// A comment.
    func.func public @main(%a: tensor<2x3xcomplex<f32>> {x = "}"} loc("f":1:2)) -> tensor<bf16>
    attributes {y} { %0 = call @f(%a) }  func.func private @f() -> () {}"""
    return parse, [pretty, (EXPORT / "program.mlir").read_bytes()[-900:]]


def settings(folder):
    from torch_pjrt import _environment, _neuron, _options, _targets

    readers = [
        _options.parse,
        _neuron.parse_cores,
        _targets.parse_target,
        lambda _: _environment.size("FUZZED", "1G"),
        lambda _: _environment.integer("FUZZED", 1, 1, 8),
        lambda _: _environment.flag("FUZZED"),
    ]

    def parse(data):
        os.environ["FUZZED"] = text_of(data)
        for read in readers:
            with contextlib.suppress(RuntimeError):
                read(text_of(data))

    seeds = [
        'a=1,b=[0, 1] c="x";d=.5',
        '{"a": [1]}',
        "0-3,8",
        "v6e-16",
        "v5p:2x2x4",
        "1.5 GiB",
        "²",
    ]
    return parse, [seed.encode() for seed in seeds]


def prices(folder):
    from torch_pjrt._plan import prices

    def parse(data):
        for name in ("prices.csv", "prices.toml"):
            (folder / name).write_bytes(data)
            with contextlib.suppress(RuntimeError):
                prices.read_prices(folder / name, [])

    seeds = [b"chip,price\nv6e,$2.70\n", b"v6e = 2.7\nv5e = 1.2\n", b"v6e;2,70\r\n"]
    return parse, seeds


def exports(folder):
    import torch_pjrt

    copy = Path(shutil.copytree(EXPORT, folder / "export"))

    def parse(data):
        (copy / "program.json").write_bytes(data)
        with contextlib.suppress(ValueError, FileNotFoundError):
            torch_pjrt.load(copy)

    return parse, [
        b"".join((EXPORT / "program.json").read_bytes().split(b"\n")).replace(b"  ", b"")
    ]


def device_names(folder):
    """It runs under `torch-pjrt run`."""
    import torch

    def parse(data):
        with contextlib.suppress(RuntimeError):
            index = torch.device("neuron" + text_of(data)).index
            assert index == (int(data[1:].replace(b"\0", b"")) if text_of(data)[1:] else None)

    return parse, [b"", b":0", b":127"]


TARGETS = {t.__name__: t for t in (stablehlo, settings, prices, exports, device_names)}
