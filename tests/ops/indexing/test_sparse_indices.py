import pytest
import torch

from tests.support import assert_matches_cpu


@pytest.mark.parametrize("rows", [[], [0], [1, 1, 3, 3, 3], [0, 0, 4]])
@pytest.mark.parametrize("narrow", [False, True])
def test_sorted_rows_become_offsets(rows, narrow):
    def offsets(device):
        indices = torch.tensor(rows, dtype=torch.long, device=device)
        return torch._convert_indices_from_coo_to_csr(indices, 5, out_int32=narrow)

    assert_matches_cpu(offsets)


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [([0, 7], IndexError, "row 7 is out of bounds"), ([3, 1], ValueError, "1 follows a larger")],
)
def test_bad_rows_raise(rows, error, message):
    with pytest.raises(error, match=message):
        torch._convert_indices_from_coo_to_csr(torch.tensor(rows, device="tpu"), 5).cpu()
