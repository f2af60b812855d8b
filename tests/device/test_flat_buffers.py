"""Flat storages seen as a few long rows, which are copied in a loop."""

import pytest
import torch

from tests.support import assert_matches_cpu, sample

LONG = 40_003


def test_columns_of_long_rows_are_read_and_written():
    def run(device):
        flat = sample(3 * LONG + 5).to(device)
        rows = flat[5:].view(3, LONG)
        before = rows[1:, 7:90].t() + 1
        rows[:, 100:30_000] *= 2
        return before, flat + 0

    assert_matches_cpu(run)


@pytest.mark.parametrize("width", [3, LONG])
def test_packing_and_unpacking_as_fsdp_does(width):
    def run(device):
        grads = [sample(*shape).bfloat16().to(device) for shape in ((7, width), (2,), (4, 2, 3))]
        widths = [2 * width, 1, 6]
        flat = torch.empty(4 * sum(widths), device=device)
        torch._chunk_cat(grads, 0, 4, out=flat.view(4, -1))
        out = [torch.empty(4 * n, device=device) for n in widths]
        torch.split_with_sizes_copy(flat.view(4, -1), widths, 1, out=[x.view(4, -1) for x in out])
        return flat, *out

    assert_matches_cpu(run)
