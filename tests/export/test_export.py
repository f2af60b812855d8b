import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import torch_pjrt
from tests.support import DEVICE, assert_close, counting, run_for_json, sample

VERSION_1 = Path(__file__).with_name("export_v1")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv, self.norm = nn.Embedding(9, 4), nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, *, scale, bias=None):
        x = self.embed(ids) + torch.arange(4, device=ids.device) * torch.tensor([1.0, 2, 3, 4]).to(
            ids.device
        )
        x = self.norm(self.conv(x.transpose(1, 2))).transpose(1, 2)
        return {"logits": self.head(x) * scale + bias, "rest": (x[:, 0], None, x[:0])}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


IDS, KEYWORDS = torch.tensor([[1, 2, 3, 8, 0], [4, 4, 5, 6, 7]]), {"scale": 0.5, "bias": sample(9)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = Net().eval(), tmp_path_factory.mktemp("export")
    with counting() as moved:
        torch_pjrt.export(model, folder, (IDS,), KEYWORDS)
    assert moved["launches"] == 0
    return model, folder


def test_a_module_loads_back_as_one_program(exported):
    model, folder = exported
    loaded = torch_pjrt.load(folder)
    with counting() as moved:
        out = loaded(IDS.flip(0), bias=KEYWORDS["bias"].to(DEVICE), scale=0.5)
    assert moved["launches"] == 1
    assert out["logits"].device.type == DEVICE
    assert_close(out, model(IDS.flip(0), **KEYWORDS))
    assert len({"embed.weight", "head.weight"} & set(loaded.weights)) == 1
    assert "stablehlo.convolution" in (folder / "program.mlir").read_text()


@pytest.mark.needs_libtpu
def test_a_transformer_runs_without_its_code_and_compiles_for_a_tpu(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=1, use_cache=False, **sizes)
    model = LlamaForCausalLM(config).eval()
    expected = model(input_ids=IDS).logits
    torch_pjrt.export(model.to(DEVICE), tmp_path, kwargs={"input_ids": IDS.to(DEVICE)})
    logits, has_library, checked = run_for_json(
        f"""
        import json, sys, torch, torch_pjrt
        out = torch_pjrt.load(sys.argv[1])(input_ids=torch.tensor({IDS.tolist()}))
        logits, checked = out["logits"].tolist(), torch.tpu.counters()["target_compiles"]
        print(json.dumps([logits, "transformers" in sys.modules, checked]))
        """,
        tmp_path,
        env={"TORCH_PJRT_CHECK_TARGET": "v6e-1"},
    )
    assert_close(torch.tensor(logits), expected)
    assert (has_library, checked) == (False, 1)


@pytest.mark.parametrize("functional", [False, True])
def test_buffers_and_inputs_are_updated(tmp_path, functional):
    class Stateful(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x.mul_(2))

    model, ours, theirs = Stateful(3, momentum=0.5), sample(4, 3), sample(4, 3)
    program = torch.export.export(model, (sample(4, 3),))
    torch_pjrt.export(program.run_decompositions() if functional else program, tmp_path)
    loaded = torch_pjrt.load(tmp_path)
    for _ in range(2):
        assert_close(loaded(ours), model(theirs))
    assert_close((ours, loaded.weights["running_var"]), (theirs, model.running_var))


def test_draws_follow_the_generator(tmp_path):
    model = Calls(lambda x: (x + torch.rand_like(x), x + torch.rand_like(x)))
    torch_pjrt.export(model, tmp_path, torch.zeros(64))
    loaded = torch_pjrt.load(tmp_path)
    torch.manual_seed(1)
    (a, b), (c, _) = loaded(torch.zeros(64)), loaded(torch.zeros(64))
    torch.manual_seed(1)
    assert torch.equal(loaded(torch.zeros(64))[0], a)
    assert not torch.equal(a, b)
    assert not torch.equal(a, c)


def test_bad_calls_name_the_cause(exported):
    loaded = torch_pjrt.load(exported[1])
    with pytest.raises(ValueError, match=r"args\[0\] as int64\[2, 5\], got int64\[1, 5\]"):
        loaded(IDS[:1], **KEYWORDS)
    with pytest.raises(ValueError, match=r"kwargs\['scale'\] as 0.5, got 2"):
        loaded(IDS, **{**KEYWORDS, "scale": 2})
    with pytest.raises(ValueError, match=r"the keys \['scale', 'bias'\], got the keys \[\]"):
        loaded(IDS)
    with pytest.raises(IndexError, match="embedding: index 9 is out of range"):
        loaded(IDS + 1, **KEYWORDS)["logits"].cpu()


def test_what_needs_the_host_is_refused_and_nothing_is_lost(exported, tmp_path):
    folder = shutil.copytree(exported[1], tmp_path / "kept")
    with pytest.raises(NotImplementedError, match=r"export: aten.nonzero.*on the host"):
        torch_pjrt.export(Calls(torch.nonzero), folder, (IDS,))
    assert_close(torch_pjrt.load(folder)(IDS, **KEYWORDS), exported[0](IDS, **KEYWORDS))
    (tmp_path / "weights.safetensors").write_text("mine")
    with pytest.raises(FileExistsError, match="choose another folder"):
        torch_pjrt.export(nn.ReLU(), tmp_path, (IDS,))


def edit_manifest(folder, **changes):
    path = folder / "program.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def cut(path):
    path.write_bytes(path.read_bytes()[:200])


def flip_a_bit(path):
    contents = path.read_bytes()
    path.write_bytes(contents[:-3] + bytes([contents[-3] ^ 1]) + contents[-2:])


def change_an_op(path):
    path.write_text(path.read_text().replace("stablehlo.add", "stablehlo.subtract", 1))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_manifest(f, version=3), "format version 3.*upgrade"),
        (lambda f: edit_manifest(f, inputs=3), "program.json is damaged"),
        (lambda f: edit_manifest(f, outputs={"set": []}), "program.json is damaged"),
        (lambda f: edit_manifest(f, written=[99]), r"damaged.*writes \[99\]"),
        (lambda f: edit_manifest(f, draws=True), "takes and gives .* but program.json lists"),
        (lambda f: cut(f / "program.json"), "cannot read .*program.json"),
        (lambda f: cut(f / "weights.safetensors"), "cannot read .*weights.safetensors"),
        (lambda f: [cut(path) for path in f.glob("*.mlir")], r"\.mlir: the StableHLO"),
        (lambda f: (f / "weights.safetensors").unlink(), "it has no weights.safetensors"),
        (lambda f: safetensors.torch.save_file({}, f / "weights.safetensors"), "has no tensor"),
        (lambda f: flip_a_bit(f / "weights.safetensors"), "safetensors is damaged: '.*' does not"),
        (lambda f: [change_an_op(path) for path in f.glob("*.mlir")], r"\.mlir: it is damaged"),
    ],
)
def test_a_damaged_export_says_what_is_wrong(exported, tmp_path, damage, message):
    folder = shutil.copytree(exported[1], tmp_path / "copy")
    damage(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        torch_pjrt.load(folder)


def test_weights_may_be_replaced_and_line_ends_changed(exported, tmp_path):
    folder = shutil.copytree(exported[1], tmp_path / "copy")
    weights = safetensors.torch.load_file(exported[1] / "weights.safetensors")
    weights["conv.bias"] = torch.ones(4)
    safetensors.torch.save_file(weights, folder / "weights.safetensors")
    for path in folder.glob("*.mlir"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert torch_pjrt.load(folder).weights["conv.bias"].tolist() == [1, 1, 1, 1]


def test_it_records_the_version_of_stablehlo(exported):
    manifest = json.loads((exported[1] / "program.json").read_text())
    assert re.fullmatch(r"1\.\d+\.\d+", manifest["stablehlo_version"])


def test_an_export_of_version_1_still_runs():
    loaded = torch_pjrt.load(VERSION_1)
    table, weight = (loaded.weights[name].cpu() for name in ("0.weight", "1.weight"))
    assert_close(loaded(IDS), table[IDS] @ weight.T)
