"""Our `flash_attn`, against the formulas in its documentation."""

import math

import pytest
import torch

from tests.support import DEVICE, assert_close, counting, sample
from torch_pjrt._substitutes.flash_attn import interface, padding, rotary


def formula(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """One sequence, as [length, heads, features]."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(q.size(-1))
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    behind = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * behind.abs()
    left, right = (math.inf if size < 0 else size for size in window_size)
    seen = (behind <= left) & (-behind <= (0 if causal else right))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -1e30).softmax(-1) * seen, v)


def moved(options):
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in options.items()}


def with_gradients(function, device, *tensors):
    leaves = [x.to(device).requires_grad_() for x in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, sample(*out.shape, seed=9).to(device))


OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (3, 1), "softcap": 1.5, "alibi_slopes": sample(4).abs()},
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("keys", [4, 7, 11])
def test_batches(options, keys):
    q, kv = sample(2, 7, 4, 8), sample(2, keys, 2, 2, 8, seed=1)

    def ours(q, kv):
        return interface.flash_attn_kvpacked_func(q, kv, **moved(options))

    def expected(q, kv):
        return torch.stack([formula(q[i], *kv[i].unbind(1), **options) for i in range(2)])

    assert_close(with_gradients(ours, DEVICE, q, kv), with_gradients(expected, "cpu", q, kv))


@pytest.mark.parametrize("compiles", [False, True])
def test_packed_sequences(compiles):
    qkv, starts, options = sample(12, 3, 4, 8), torch.tensor([0, 5, 5, 12]).int(), OPTIONS[2]
    given = moved({"cu_seqlens": starts, "max_seqlen": 7, **options})

    def ours(qkv):
        return interface.flash_attn_varlen_qkvpacked_func(qkv, **given)

    def expected(qkv):
        return torch.cat([formula(*part.unbind(1), **options) for part in qkv.split([5, 7])])

    ours = torch.compile(ours, fullgraph=True) if compiles else ours
    assert_close(with_gradients(ours, DEVICE, qkv), with_gradients(expected, "cpu", qkv))


def rotated(x, angles, interleaved):
    """As complex numbers. `angles` has a row for each token."""
    width = 2 * angles.size(-1)
    pairs = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1))
    pairs = (pairs if interleaved else pairs.mT).contiguous()
    turned = torch.view_as_real(torch.view_as_complex(pairs) * (1j * angles[..., None, :]).exp())
    return torch.cat([(turned if interleaved else turned.mT).flatten(-2), x[..., width:]], -1)


@pytest.mark.parametrize("layout", ["plain", "indexed", "left-padded", "paged"])
def test_the_cache_is_written_and_read(layout):
    q, new, angles = sample(2, 3, 4, 8), sample(2, 2, 3, 2, 8, seed=1), sample(16, 2, seed=2)
    caches, lengths, firsts = sample(2, 2, 16, 2, 8, seed=3), [5, 11], [0, 0]
    stored, options = caches, {"cache_seqlens": torch.tensor(lengths).int()}
    if layout == "indexed":
        stored, options["cache_batch_idx"] = caches.flip(1), torch.tensor([1, 0]).int()
    elif layout == "left-padded":
        options["cache_leftpad"] = torch.tensor(firsts := [2, 7]).int()
    elif layout == "paged":
        stored = caches.view(2, 8, 4, 2, 8).flip(1)
        options["block_table"] = torch.arange(7, -1, -1).int().view(2, 4)
    stored = [cache.to(DEVICE) for cache in stored]
    given = [x.to(DEVICE) for x in (*new, angles.cos(), angles.sin())]
    with counting() as counts:
        out = interface.flash_attn_with_kvcache(
            q.to(DEVICE), *stored, *given, causal=True, **moved(options)
        )
    assert counts["host_reads"] == counts["fallbacks"] == 0
    for row, (first, end) in enumerate(zip(firsts, lengths, strict=True)):
        own = angles[end : end + 3]
        caches[0, row, end : end + 3] = rotated(new[0, row], own, True)
        caches[1, row, end : end + 3] = new[1, row]
        keys, values = caches[:, row, first : end + 3]
        assert_close(out[row], formula(rotated(q[row], own, True), keys, values, causal=True))
    written = torch.stack(stored).cpu()
    written = written.flip(1) if layout in ("indexed", "paged") else written
    assert_close(written.reshape(caches.shape), caches)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embeddings(interleaved):
    qkv, layer = sample(2, 5, 3, 2, 8), rotary.RotaryEmbedding(6, 100, interleaved).to(DEVICE)
    angles = torch.arange(9)[:, None] * 100 ** -(torch.arange(0, 6, 2) / 6)

    def expected(x):
        turned = [rotated(x[:, :, i], angles[4:], interleaved) for i in range(2)]
        return torch.stack([*turned, x[:, :, 2]], 2)

    ours = with_gradients(lambda x: layer(x, seqlen_offset=4), DEVICE, qkv)
    assert_close(ours, with_gradients(expected, "cpu", qkv))
    x, options = sample(5, 2, 8), {"cu_seqlens": torch.tensor([0, 2, 5]).int()}
    options |= {"seqlen_offsets": torch.tensor([6, 1]), "cos": angles.cos(), "sin": angles.sin()}
    written = x.to(DEVICE)
    rotary.apply_rotary_emb(written, interleaved=interleaved, inplace=True, **moved(options))
    assert_close(written, rotated(x, angles[[6, 7, 1, 2, 3]], interleaved))


def test_padding_is_removed_and_put_back():
    x, mask = sample(2, 4, 3).to(DEVICE), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]], device=DEVICE)
    tokens, indices, starts, longest, used = padding.unpad_input(x, mask)
    assert (starts.tolist(), starts.dtype, longest) == ([0, 2, 5], torch.int32, 3)
    assert used.tolist() == [2, 3]
    assert_close(padding.pad_input(tokens, indices, 2, 4), x * mask[..., None])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]], device=DEVICE)
    assert padding.unpad_input_for_concatenated_sequences(x, lengths)[2].tolist() == [0, 1, 3, 7]


@pytest.mark.slow
def test_it_is_supplied_only_if_asked_for_or_installed(shell):
    shell.write(
        "use.py",
        """
        import importlib.util, torch
        print("found", importlib.util.find_spec("flash_attn") is not None)
        import flash_attn
        from flash_attn.bert_padding import pad_input
        from flash_attn.layers.rotary import apply_rotary_emb
        x = torch.ones(1, 2, 1, 8).cuda()
        version = getattr(flash_attn, "__version__", 0)
        print(flash_attn.flash_attn_func(x, x, x).sum().item(), version)
        """,
    )
    output = shell("run", "use.py", status=1)
    assert "found False" in output and "pass --supply flash_attn" in output
    report = shell.report("check", "--supply", "flash_attn", "use.py")
    assert "16.0 0" in shell.output
    (substitution,) = report["substitutions"]
    assert substitution["line"] == shell.line("use.py", "import flash_attn")
    for folder in ("flash_attn", "flash_attn-2.8.3.dist-info"):
        (shell.folder / folder).mkdir()
    shell.write("flash_attn/__init__.py", "import flash_attn_2_cuda")
    shell.write("flash_attn-2.8.3.dist-info/METADATA", "Name: flash_attn\nVersion: 2.8.3")
    assert "16.0 2.8.3" in shell("run", "use.py")


@pytest.mark.slow
def test_transformers_gets_our_attention_and_reads_nothing(shell):
    shell.write(
        "models.py",
        """
        import torch, transformers as hf
        from torch.testing import assert_close

        assert hf.TrainingArguments("out", tf32=False).tf32 is False
        sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=4, head_dim=8,
                     num_key_value_heads=2, num_hidden_layers=4, vocab_size=50, sliding_window=4,
                     attn_logit_softcapping=0.02, query_pre_attn_scalar=1)
        flash, plain = (
            hf.AutoModelForCausalLM.from_config(hf.Gemma2Config(**sizes), attn_implementation=name)
            .cuda() for name in ("flash_attention_2", "eager")
        )
        flash.load_state_dict(plain.state_dict())
        ids = torch.randint(3, 50, (2, 9), device="cuda")
        mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 7 + [0] * 2], device="cuda")
        positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]], device="cuda")
        for given, kept in [
            (dict(input_ids=ids), 1),
            (dict(input_ids=ids, attention_mask=mask), mask[..., None]),
            (dict(input_ids=ids[:1], position_ids=positions, use_cache=False), 1),
        ]:
            results = []
            for model in (flash, plain):
                before = torch.cuda.synchronize() or torch.tpu.counters()["host_reads"]
                logits = model(**given).logits * kept
                # transformers reads once for each kind of mask, and not in each layer.
                assert torch.tpu.counters()["host_reads"] - before <= 2
                grads = torch.autograd.grad(logits.square().sum(), model.parameters())
                results.append([logits, *grads])
            assert_close(*results, rtol=1e-4, atol=1e-4)
        options = dict(attention_mask=mask[:1], max_new_tokens=4, do_sample=False)
        assert_close(flash.generate(ids[:1], **options), plain.generate(ids[:1], **options))
        assert hf.TrainingArguments("out", tf32=True).tf32
        assert_close((torch.eye(2).cuda() @ torch.eye(2).cuda()).cpu(), torch.eye(2))
        print("all equal")
        """,
    )
    assert "all equal" in shell("run", "models.py")
