"""Each parser, with inputs to start from and the errors by which it may refuse one."""

import contextlib
import json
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
    from torch_pjrt._distributed.slice import _grid

    readers = [
        _options.parse,
        _neuron.parse_cores,
        _targets.parse_target,
        lambda _: _environment.size("FUZZED", "1G"),
        lambda _: _environment.integer("FUZZED", 1, 1, 8),
        lambda _: _environment.flag("FUZZED"),
        lambda _: _grid("v5p", 8),
    ]

    def parse(data):
        os.environ["FUZZED"] = os.environ["TPU_TOPOLOGY"] = text_of(data)
        for read in readers:
            with contextlib.suppress(RuntimeError):
                read(text_of(data))

    seeds = [
        'a=1,b=[0, 1] c="x";d=.5',
        '{"a": [1]}',
        "0-3,8",
        "v6e-16",
        "2x2x2",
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
    """Damaged bytes are hardly ever JSON, so each pair of bytes replaces one of its values."""
    import torch

    from torch_pjrt._export.running import Exported

    copy = Path(shutil.copytree(EXPORT, folder / "export"))
    whole = (EXPORT / "program.json").read_text()
    odd = [None, True, 0, -1, 2**70, 0.5, "", "add", "\ud800", [], [0], [[]], {}, {"value": 1}]

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    def parse(data):
        manifest = json.loads(whole)
        for where, what in zip(data[:8:2], data[1::2], strict=False):
            found = list(places(manifest))
            choices = odd + [parent[key] for parent, key in found]
            parent, key = found[where % len(found)]
            parent[key] = json.loads(json.dumps(choices[what % len(choices)]))
        (copy / "program.json").write_text(json.dumps(manifest))
        with contextlib.suppress(ValueError, FileNotFoundError):
            Exported(copy, "tpu")(torch.ones(2, 5, dtype=torch.int64))

    return parse, [b""]


def scripts(folder):
    from torch_pjrt._check import sources

    def parse(data):
        (folder / "script.py").write_bytes(data)
        sources.scan({str(folder / "script.py")})

    return parse, [b"# coding: latin-1\nimport torch.cuda\r\nx = (a\n.cuda('cuda:0'), 'nccl')\n"]


def device_names(folder):
    """It runs under `torch-pjrt run`."""
    import torch

    def parse(data):
        rest = text_of(data)
        with contextlib.suppress(RuntimeError):
            for name in ("cuda", "neuron"):
                assert torch.device(name + rest) == torch.device("tpu" + rest)

    return parse, [b"", b":0", b":127"]


TARGETS = {t.__name__: t for t in (stablehlo, settings, prices, exports, scripts, device_names)}
