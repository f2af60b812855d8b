"""The reference is bitsandbytes' own CPU backend."""

import bitsandbytes as bnb
import pytest
import torch
import transformers as hf

from tests.support import DEVICE, assert_close, assert_matches_cpu, counting, live_bytes, sample


def tiny_llama(folder, width=128):
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        hidden_size=width,
        intermediate_size=2 * width,
        num_attention_heads=4,
        num_hidden_layers=2,
        vocab_size=64,
    )
    hf.LlamaForCausalLM(config).save_pretrained(folder)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize(("shape", "storage"), [((7, 33), torch.uint8), ((8, 64), torch.bfloat16)])
def test_four_bit_codes(kind, shape, storage):
    def case(device):
        options = {"quant_type": kind, "quant_storage": storage}
        packed, state = bnb.functional.quantize_4bit(sample(*shape).to(device), **options)
        return packed.view(torch.uint8), bnb.functional.dequantize_4bit(packed, state)

    assert_matches_cpu(case)


def test_an_nf4_checkpoint_loads_and_stays_small(tmp_path):
    tiny_llama(tmp_path / "plain", width=256)
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = hf.BitsAndBytesConfig(load_in_4bit=True, **options)
    load = hf.AutoModelForCausalLM.from_pretrained
    load(tmp_path / "plain", quantization_config=config, device_map="cpu").save_pretrained(tmp_path)
    before = live_bytes()
    model = load(tmp_path, device_map=DEVICE)
    tokens = torch.arange(12)[None]
    with counting() as moved, torch.no_grad():
        logits = model(tokens.to(DEVICE)).logits.cpu()
    assert moved["fallbacks"] == 0
    linear = [layer for layer in model.modules() if isinstance(layer, bnb.nn.Linear4bit)]
    others = sum(p.nbytes for p in model.parameters() if p.is_floating_point())
    assert live_bytes() - before - others < 0.3 * sum(
        2 * x.in_features * x.out_features for x in linear
    )
    # In training mode the CPU keeps the checkpoint's layout, and float32.
    assert_close(logits, load(tmp_path, device_map="cpu").train()(tokens).logits, atol=1e-4)


@pytest.mark.parametrize("threshold", [0.0, 2.5])
def test_int8_layers(threshold):
    def case(device):
        torch.manual_seed(0)
        layer = bnb.nn.Linear8bitLt(64, 24, has_fp16_weights=False, threshold=threshold).to(device)
        x = sample(5, 64).half().to(device).requires_grad_()
        out = layer.eval()(x)  # In training, the CPU does not quantise the input.
        return out, torch.autograd.grad(out.sum(), x)[0]

    assert_matches_cpu(case, rtol=2e-3, atol=2e-3)


def trained(device, name, size, **options):
    weight = sample(size).to(device).requires_grad_()
    optimizer = getattr(bnb.optim, name)([weight], lr=0.01, weight_decay=0.1, **options)
    for step in range(4):
        weight.grad = (1 + sample(size, seed=step + 1) / 4).to(device)
        with counting() as moved:
            optimizer.step()
    assert moved["programs"] == moved["fallbacks"] == 0
    return (weight.detach().cpu() - sample(size)) / 0.01, optimizer.state[weight]["state1"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("LARS", {"momentum": 0.9}),
        ("Lion8bit", {}),
        ("AdEMAMix8bit", {}),
        ("RMSprop8bit", {}),
        ("Adagrad", {}),
        ("SGD8bit", {"momentum": 0.9}),
    ],
)
def test_optimizers(name, options):
    ours, theirs = (trained(device, name, 5000, **options)[0] for device in (DEVICE, "cpu"))
    # Near the middle of two levels, the CPU's table may choose the other one.
    assert_close(ours, theirs, rtol=2e-2 if "8bit" in name else 1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:Paged optimizers")
def test_a_paged_optimizer_trains_a_million_elements():
    (ours, state), (theirs, _) = (trained(d, "PagedAdamW8bit", 10**6) for d in (DEVICE, "cpu"))
    assert (state.dtype, state.device.type) == (torch.uint8, DEVICE)
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()
