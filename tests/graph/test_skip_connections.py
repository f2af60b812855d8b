"""XLA:CPU would recompute a model's whole chain of skip connections in each layer's kernels."""

import pytest
import torch

from tests.support import DEVICE, assert_close, sample


@pytest.mark.parametrize(("blocks", "barriers"), [(3, 0), (12, 4)])
def test_a_long_chain_in_one_program_is_cut_by_barriers(blocks, barriers):
    def model(x, weight):
        for _ in range(blocks):
            x = x + (x @ weight).tanh()
        return x

    inputs = sample(5, 9), sample(9, 9, seed=1) / 9
    ours, graph = [x.to(DEVICE) for x in inputs], torch.tpu.TPUGraph()
    with torch.tpu.graph(graph):
        out = model(*ours)
    graph.replay()
    assert_close(out, model(*inputs))
    assert torch.tpu.programs()[-1].stablehlo().count("optimization_barrier") == barriers
