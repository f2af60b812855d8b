import pytest

from tests.support import run_python


@pytest.fixture
def run():
    env = {"TORCH_PJRT_PLATFORM": "cpu", "TORCH_PJRT_DEVICE_COUNT": 6}
    return lambda code, *args: run_python(code, *args, env=env)


def test_copies_and_training_across_devices(run):
    run("""
        import copy, pytest, torch
        from tests.support import assert_close, counting, sample

        assert torch.tpu.device_count() == 6
        x = sample(4, 3)
        with counting() as moved:
            far = (x.to("tpu:0") * 2).to("tpu:5") + 1
            turned = torch.zeros(3, 8, dtype=torch.double, device="tpu:2")
            turned[:, ::2] = far.t()
        assert moved["host_reads"] == 0 and far.device.index == 5
        assert_close(turned[:, ::2], (x * 2 + 1).t().double())
        with pytest.raises(RuntimeError, match="tpu:5.*tpu:2|tpu:2.*tpu:5"):
            far + turned[:, :4].t()

        def gradients(first, second):
            torch.manual_seed(0)
            a, b = torch.nn.Linear(3, 5).to(first), torch.nn.Linear(5, 2).to(second)
            b(a(x.to(first)).tanh().to(second)).square().sum().backward()
            return a.weight.grad, b.weight.grad

        assert_close(gradients("tpu:1", "tpu:3"), gradients("cpu", "cpu"))
    """)


def test_a_device_map_spreads_a_model(run, tmp_path):
    code = """
        import sys, torch, transformers

        config = transformers.LlamaConfig(
            vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=2,
            num_attention_heads=2,
        )
        reference = transformers.LlamaForCausalLM(config).eval()
        reference.save_pretrained(sys.argv[1])
        first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0"]
        places = dict.fromkeys(first, "tpu:0")
        places.update(dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "tpu:1"))
        model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map=places)
        assert {str(p.device) for p in model.parameters()} == {"tpu:0", "tpu:1"}
        tokens = torch.arange(8).view(1, 8)
        torch.testing.assert_close(model(tokens.to("tpu")).logits.cpu(), reference(tokens).logits)
    """
    run(code, tmp_path)
