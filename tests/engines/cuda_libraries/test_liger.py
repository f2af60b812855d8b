"""Liger's own Triton code, and the plain ops that take its place, check each other."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from liger_kernel import ops
from liger_kernel.transformers import LigerCrossEntropyLoss, liger_rotary_pos_emb

from tests.support import DEVICE, assert_close, counting, sample
from torch_pjrt._substitutes import liger

TARGET = torch.tensor([3, -100, 49, 0, 7, 7])
ANGLES = sample(2, 5, 4).repeat(1, 1, 2)
EXTRAS = (sample(50).abs(), -100, 0.01, 0.1, "mean", 2.0, True)

# The op, the shapes of the arguments that get gradients, and the other arguments.
CASES = [
    ("rms_norm", [(2, 5, 24), (24,)], [1e-6]),
    ("rms_norm", [(10, 24), (24,)], [1e-6, 1.0, "gemma"]),
    ("fused_add_rms_norm", [(10, 24), (10, 24), (24,)], [1e-6]),
    ("layer_norm", [(10, 24), (24,), (24,)], [1e-5]),
    ("swiglu", [(2, 5, 24), (2, 5, 24)], []),
    ("geglu", [(10, 24), (10, 24)], []),
    ("rope", [(2, 4, 5, 8), (2, 2, 5, 8)], [ANGLES.cos(), ANGLES.sin()]),
    ("cross_entropy", [(6, 50)], [TARGET, None]),
    ("cross_entropy", [(6, 50)], [TARGET, *EXTRAS, True, True]),
    ("fused_linear_cross_entropy", [(6, 32), (50, 32)], [TARGET, None, *EXTRAS, None, True, True]),
]


def results_of(apply, device, shapes, others):
    leaves = [sample(*shape, seed=n).to(device).requires_grad_() for n, shape in enumerate(shapes)]
    others = [x.to(device) if torch.is_tensor(x) else x for x in others]
    made = apply(*(leaf * 1 for leaf in leaves), *others)
    made = [x for x in ([made] if torch.is_tensor(made) else made) if x is not None]
    outs = [x for x in made if x.dim() > 1] or made[:1]
    total = sum((x * sample(*x.shape, seed=9).to(device)).sum() for x in outs)
    return [x.detach().cpu() for x in (*made, *torch.autograd.grad(total, leaves))]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "shapes", "others"), CASES, ids=[case[0] for case in CASES])
def test_its_kernels_match_the_plain_ops(name, shapes, others):
    kind, plain = liger.OPS[name]
    assert getattr(ops, kind).apply is plain
    own = getattr(importlib.import_module(f"liger_kernel.ops.{name}"), kind)
    with counting() as moved:
        results = results_of(own.apply, DEVICE, shapes, others)
    assert moved["fallbacks"] == 0
    assert_close(results, results_of(plain, "cpu", shapes, others))


def test_its_dispatcher_chooses_the_plain_ops():
    logits, q = sample(6, 50), sample(2, 4, 5, 8)
    assert_close(LigerCrossEntropyLoss()(logits, TARGET), F.cross_entropy(logits, TARGET))
    expected = q * ANGLES.cos()[:, None] + q.roll(4, -1) * ANGLES.sin()[:, None] * SIGNS
    assert_close(liger_rotary_pos_emb(q, q, ANGLES.cos(), ANGLES.sin())[0], expected)


SIGNS = torch.tensor([-1] * 4 + [1] * 4)


def test_the_fused_loss_is_the_same_in_pieces(monkeypatch):
    _, shapes, others = CASES[-1]
    whole = results_of(liger.fused_linear_cross_entropy, "cpu", shapes, others)
    monkeypatch.setattr(liger, "_MAX_LOGITS", 200)
    assert_close(results_of(liger.fused_linear_cross_entropy, DEVICE, shapes, others), whole)
