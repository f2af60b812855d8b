"""Each parser, with inputs to start from and the errors by which it may refuse one."""

import contextlib
import json
import os
import shutil
from pathlib import Path

from tests.support import ROOT

EXPORT = ROOT / "tests" / "export" / "export_v1"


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
    from torch_pjrt._base import environment
    from torch_pjrt._platform import neuron, plugin_options, targets
    from torch_pjrt._platform.tpu_slice import _grid

    readers = [
        plugin_options.parse,
        neuron.parse_cores,
        targets.parse_target,
        targets.parse_any_target,
        lambda _: environment.size("FUZZED", "1G"),
        lambda _: environment.integer("FUZZED", 1, 1, 8),
        lambda _: environment.flag("FUZZED"),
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
    from torch_pjrt._tools.plan.pricing import prices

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

    from torch_pjrt._export.running import load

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
            load(copy, "tpu")(torch.ones(2, 5, dtype=torch.int64))

    return parse, [b""]


def scripts(folder):
    from torch_pjrt._tools.check import sources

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


def libtpu_answers(folder):
    """Their wording is libtpu's to change, so none may be refused."""
    from torch_pjrt._tools.plan.estimation import figures

    def parse(data):
        assert figures.cycles_of(data) >= 0
        assert (figures.bytes_wanted(text_of(data)) or 0) >= 0

    seeds = [b'{"estimated_cycles":"1204"}', b"HLO temporaries (64.50G)", b"program   1.5M"]
    return parse, seeds


def products(folder):
    """The bytes choose an op and its sizes, which the cost model must be able to price."""
    import torch

    from torch_pjrt._base import _C
    from torch_pjrt._device import _state
    from torch_pjrt._platform import targets
    from torch_pjrt._tools import journal
    from torch_pjrt._tools.device_model import model_of

    _state.keep_journal(platforms=("tpu",))
    device = model_of(targets.parse_target("v6e-1")).core()
    functional = torch.nn.functional
    cases = [
        (torch.matmul, "ab,bc"),
        (torch.matmul, "a,a"),
        (torch.matmul, "abc,c"),
        (torch.matmul, "dab,dbc"),
        (functional.bilinear, "ab,ac,dbc"),
        (functional.conv1d, "abc,dbe"),
        (functional.conv2d, "abcc,dbee"),
        (functional.conv_transpose2d, "abcc,bdee"),
        (functional.scaled_dot_product_attention, "abcd,abed,abed"),
    ]

    def parse(data):
        case, kind, *sizes = data.ljust(7, b"\2")[:7]
        function, shapes = cases[case % len(cases)]
        dtype = (torch.float32, torch.bfloat16, torch.float64, torch.complex64)[kind % 4]
        dims = [[sizes[ord(name) - ord("a")] % 6 for name in s] for s in shapes.split(",")]
        inputs = [torch.ones(d, dtype=dtype).to("tpu").requires_grad_() for d in dims]
        with contextlib.suppress(RuntimeError):
            function(*inputs).abs().sum().backward()
        for launch in journal.take_launches():
            estimate = _C.estimate_program(launch.program, device)
            assert 0 <= estimate.seconds < 1 and estimate.bytes_sent == 0
            assert all(0 < product.fill <= 1 for _, product in estimate.products)
        torch.tpu.synchronize()  # libFuzzer exits without the hook that waits for compiles.

    return parse, [bytes([case, 0, 2, 3, 4, 5, 1]) for case in range(len(cases))]


TARGETS = {
    target.__name__: target
    for target in (
        stablehlo,
        settings,
        prices,
        exports,
        scripts,
        device_names,
        libtpu_answers,
        products,
    )
}
