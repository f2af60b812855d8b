"""Compiled flex attention broadcasts what a score function reads, as T5's position bias needs."""

import torch
from torch.nn.attention.flex_attention import flex_attention

from tests.support import DEVICE, assert_matches_cpu, sample


def test_a_bias_with_a_batch_of_one_serves_every_row():
    def attend(device):
        x = sample(3, 2, 4, 16).to(device).requires_grad_()
        bias = sample(1, 2, 4, 4, seed=1).to(device).requires_grad_()
        if device == DEVICE:
            out = torch.compile(flex_attention)(x, x, x, lambda s, b, h, q, k: s + bias[b, h, q, k])
        else:
            out = torch.nn.functional.scaled_dot_product_attention(x, x, x, bias)
        return out, *torch.autograd.grad(out.square().sum(), [x, bias])

    assert_matches_cpu(attend)
