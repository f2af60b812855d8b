"""Exports with `dynamic_shapes`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim

import torch_pjrt
from tests.export.test_export import Calls
from tests.support import DEVICE, assert_close, counting, run_for_json, sample

VERSION_2 = Path(__file__).with_name("export_v2")
BATCH, LENGTH = Dim("batch", min=1, max=8), Dim("length", min=1, max=40)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.places = nn.Embedding(9, 8), nn.Embedding(40, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, ids, *, mask):
        x = self.embed(ids) + self.places(torch.arange(ids.size(1), device=ids.device))
        x = self.layer(x, src_key_padding_mask=mask)
        return {"tokens": x, "mean": x.sum(1) / x.size(1), "last": x[:, -1]}


def request(batch, length):
    ids = torch.arange(batch * length).view(batch, length) % 9
    return (ids,), {"mask": (ids == 4) & (torch.arange(length) > 0)}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = Encoder().eval(), tmp_path_factory.mktemp("export")
    shapes = dict.fromkeys(("ids", "mask"), (BATCH, LENGTH))
    torch_pjrt.export(model, folder, *request(2, 5), dynamic_shapes=shapes)
    return model, folder


def test_any_size_in_bounds_gives_eagers_results(exported):
    model, loaded = exported[0], torch_pjrt.load(exported[1])
    for sizes in [(1, 1), (1, 7), (3, 1), (2, 5), (5, 5), (8, 40), (7, 39)]:
        args, kwargs = request(*sizes)
        assert_close(loaded(*args, **kwargs), model(*args, **kwargs))


def test_a_bucket_is_one_program(exported):
    model, loaded = exported[0], torch_pjrt.load(exported[1])
    requests = [request(*sizes) for sizes in [(3, 17), (4, 32), (3, 20), (4, 21), (4, 31)]]
    with counting() as moved:
        results = [loaded(*args, **kwargs)["mean"].cpu() for args, kwargs in requests]
    assert (moved["programs"], moved["launches"]) == (1, len(requests))
    assert_close(results, [model(*args, **kwargs)["mean"] for args, kwargs in requests])


def test_a_size_out_of_bounds_is_refused_by_name(exported):
    loaded = torch_pjrt.load(exported[1])
    for (args, kwargs), message in [
        (request(9, 3), "batch from 1 to 8, but dimension 0 of ids has size 9"),
        (request(2, 41), "length from 1 to 40, but dimension 1 of ids has size 41"),
        (request(0, 3), "batch from 1 to 8"),
        ((request(2, 3)[0], request(2, 4)[1]), r"mask of shape \[2, 3\], got \[2, 4\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            loaded(*args, **kwargs)


def branch(x):
    return torch.cond(x.sum() > 0, lambda x: x.cos().mean(0), lambda x: x.amax(0), (x,))


def branch_on_size(x):
    return torch.cond(x.size(0) > 4, lambda x: x + 1, lambda x: x * 2, (x,))


def loop(x):
    return torch.while_loop(lambda x: x.abs().mean() < 9, lambda x: (x * 2,), (x,))[0]


@pytest.mark.parametrize("function", [branch, branch_on_size, loop])
def test_control_flow_reads_nothing(tmp_path, function):
    torch_pjrt.export(Calls(function), tmp_path, sample(3, 2), dynamic_shapes=[((BATCH, None),)])
    loaded, inputs = torch_pjrt.load(tmp_path), [sample(n, 2) + n % 2 * 4 - 2 for n in (3, 4, 5, 6)]
    with counting() as moved:
        results = [loaded(x) for x in inputs]
    assert moved["host_reads"] == 0
    assert_close(results, [function(x) for x in inputs])


def test_derived_sizes_and_writes(tmp_path):
    class Pairs(nn.BatchNorm1d):
        def forward(self, x, y):
            return super().forward(x.mul_(2)).view(-1, 2, 3).sum(1) + y[1:]

    model, half = Pairs(3), Dim("half", min=2, max=9)
    shapes = (2 * half, None), (half + 1, None)
    program = torch.export.export(model, (sample(6, 3), sample(4, 3)), dynamic_shapes=shapes)
    torch_pjrt.export(program, tmp_path)
    loaded = torch_pjrt.load(tmp_path)
    for n in (5, 7):
        ours, theirs = sample(2 * n, 3), sample(2 * n, 3)
        assert_close(loaded(ours, sample(n + 1, 3)), model(theirs, sample(n + 1, 3)))
        assert_close((ours, loaded.weights["running_var"]), (theirs, model.running_var))
    with pytest.raises(ValueError, match=r"x of shape \[6, 3\], got \[7, 3\]"):
        loaded(sample(7, 3), sample(4, 3))
    with pytest.raises(RuntimeError, match="18"):
        torch_pjrt.export(program, tmp_path, (sample(20, 3), sample(11, 3)))


class Decoder(nn.Module):
    """The cache goes in and comes out as tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, past):
        from transformers import DynamicCache

        cache = DynamicCache(past, config=self.model.config)
        logits = self.model(ids, past_key_values=cache, use_cache=True).logits
        return logits[:, -1], [(layer.keys, layer.values) for layer in cache.layers]


DECODE = """
    import json, sys, torch, torch_pjrt
    step = torch_pjrt.load(sys.argv[1])
    tokens, count, layers, heads, width = json.loads(sys.argv[2])
    ids, past = torch.tensor([tokens]), [(torch.empty(1, heads, 0, width),) * 2] * layers
    programs = []
    for _ in range(count):
        logits, past = step(ids, past)
        tokens.append(logits.cpu().argmax().item())
        ids = torch.tensor([tokens[-1:]])
        programs.append(torch.tpu.counters()["compiles"] + torch.tpu.counters()["cache_loads"])
    print(json.dumps([tokens, programs, "transformers" in sys.modules]))
"""


def assert_decodes_as_eager(model, prompt, count, folder):
    config, past = model.config, Dim("past", min=0, max=255)
    sizes = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
    cache = [tuple(sample(2, 1, sizes[1], 3, sizes[2])) for _ in range(sizes[0])]
    shapes = {1: Dim("new", min=1, max=256)}, [({2: past}, {2: past})] * sizes[0]
    torch_pjrt.export(Decoder(model), folder, (prompt[:, :2].clone(), cache), dynamic_shapes=shapes)
    expected = model.generate(prompt, do_sample=False, max_new_tokens=count, eos_token_id=None)
    given = json.dumps([prompt[0].tolist(), count, *sizes])
    tokens, programs, has_code = run_for_json(DECODE, folder, given)
    assert (tokens, has_code) == (expected[0].tolist(), False)
    assert programs[-1] == programs[-10]  # These steps are in one bucket.


def test_a_decoder_with_its_cache_runs_without_its_code(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=1, initializer_range=1.0, **sizes)
    prompt = torch.arange(17)[None]
    assert_decodes_as_eager(LlamaForCausalLM(config).eval(), prompt, 12, tmp_path)


@pytest.mark.slow
def test_smollm_decodes_eagers_tokens(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name)("The sea is salty because", return_tensors="pt")
    assert_decodes_as_eager(model, prompt.input_ids, 40, tmp_path)


@pytest.mark.slow
def test_distilbert_serves_any_batch_without_its_code(tmp_path):
    from transformers import AutoModel

    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")

    def inputs(batch, length):
        ids = torch.randint(1000, 9000, (batch, length))
        mask = torch.arange(length) < torch.linspace(length, 1, batch)[:, None]
        return {"input_ids": ids, "attention_mask": mask.long()}

    sizes = Dim("batch", min=1, max=32), Dim("length", min=1, max=512)
    shapes = dict.fromkeys(inputs(2, 9), sizes)
    torch_pjrt.export(model, tmp_path / "export", kwargs=inputs(2, 9), dynamic_shapes=shapes)
    sizes = [(1, 1), (1, 512), (32, 1), (3, 17), (4, 30), (7, 100), (19, 45), (32, 512)]
    with torch.no_grad():
        cases = [(x, model(**x).last_hidden_state) for x in (inputs(*each) for each in sizes)]
    torch.save(cases, tmp_path / "cases.pt")
    errors, has_code = run_for_json(
        """
        import json, sys, torch, torch_pjrt
        run, cases = torch_pjrt.load(sys.argv[1] + "/export"), torch.load(sys.argv[1] + "/cases.pt")
        errors = [(run(**x)["last_hidden_state"].cpu() - y).abs().max().item() for x, y in cases]
        print(json.dumps([errors, "transformers" in sys.modules]))
        """,
        tmp_path,
    )
    assert_close(torch.tensor(errors), torch.zeros(len(sizes)), atol=1e-3)
    assert not has_code


def test_what_needs_code_is_refused(tmp_path):
    @torch.library.custom_op("tests::doubled", mutates_args=())
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_fake(torch.empty_like)
    with pytest.raises(NotImplementedError, match=r"tests\.doubled.* needs its code"):
        torch_pjrt.export(Calls(doubled), tmp_path, sample(3), dynamic_shapes=[((BATCH,),)])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["aten.from_file.default", "os.path.exists", "builtins.eval"])
def test_a_graph_can_call_only_ops_that_compute(exported, tmp_path, name):
    folder = shutil.copytree(exported[1], tmp_path / "copy")
    graph, manifest = (json.loads((folder / f"{x}.json").read_text()) for x in ("graph", "program"))
    graph["graph"]["calls"][0][0] = name
    (folder / "graph.json").write_text(json.dumps(graph))
    with pytest.raises(ValueError, match=r"graph\.json: it is damaged: its checksum"):
        torch_pjrt.load(folder)
    del manifest["crc32"]
    (folder / "program.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"graph\.json is damaged"):
        torch_pjrt.load(folder)


def test_an_export_of_version_2_still_runs():
    loaded = torch_pjrt.load(VERSION_2)
    table, weight = (loaded.weights[name].cpu() for name in ("0.weight", "1.weight"))
    (ids,), _ = request(3, 6)
    assert_close(loaded(ids.to(DEVICE)), table[ids] @ weight.T)
