"""Sparse COO, CSR and CSC tensors. The conformance sweep has the elementwise ops."""

import copy
import io

import pytest
import torch

from tests.support import DEVICE, assert_close, assert_matches_cpu, counting, sample

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

COO, CSR, CSC = LAYOUTS = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


def matrix(device, layout=COO, shape=(5, 4), seed=0):
    """Its second row is empty."""
    dense = sample(*shape, seed=seed).relu().index_fill(0, torch.tensor(1), 0)
    return dense.to_sparse(layout=layout).to(device)


def repeated(device, shift=0):
    indices = torch.tensor([[3, 0, 3, 4, 0, 3], [1, 2, 1, shift, 2, 3 - shift]], device=device)
    return torch.sparse_coo_tensor(indices, sample(6).to(device), (5, 4))


def dense(x, *shape):
    return sample(*shape, seed=7).to(x.device)


def assert_native(run):
    def in_dense_form(device):
        results = run(device)
        layouts.append([x.layout for x in results])
        return [x.cpu().to_dense().to(device) for x in results]

    layouts = []
    with counting() as moved:
        assert_matches_cpu(in_dense_form)
    assert layouts[0] == layouts[1]
    assert moved["fallbacks"] == 0


@pytest.mark.parametrize("layout", [*LAYOUTS, torch.sparse_bsr])
def test_a_tensor_moves_is_copied_and_is_saved(layout):
    blocks = (2, 2) if layout == torch.sparse_bsr else None
    expected = sample(4, 6).relu().to_sparse(layout=layout, blocksize=blocks)
    x, file = expected.to(DEVICE), io.BytesIO()
    torch.save(x, file)
    for place in (None, "cpu"):
        file.seek(0)
        loaded = torch.load(file, map_location=place)
        assert loaded.device.type == (place or DEVICE)
        assert_close(loaded.cpu(), expected)
    assert_close([x.clone().cpu(), x.double().float().cpu()], [expected] * 2)
    assert f"device='{x.device}'" in repr(x)
    if layout == COO:
        assert_close(copy.deepcopy(x).cpu(), expected)


@pytest.mark.parametrize("source", [torch.strided, *LAYOUTS])
@pytest.mark.parametrize("target", LAYOUTS)
def test_conversions_give_the_same_indices(source, target):
    x = matrix("cpu").to_dense() if source == torch.strided else matrix("cpu", source)
    with counting() as moved:
        assert_close(x.to(DEVICE).to_sparse(layout=target).cpu(), x.to_sparse(layout=target))
    assert moved["fallbacks"] == 0


def test_coalescing_sorts_and_sums_with_one_read():
    x = repeated(DEVICE)
    with counting() as moved:
        merged = x.coalesce()
    assert moved["host_reads"] == 1
    assert merged.is_coalesced()
    assert_close(merged.cpu(), repeated("cpu").coalesce())


ANY = {
    "mm": lambda x: x @ dense(x, 4, 3),
    "sparse_mm": lambda x: torch.sparse.mm(x, dense(x, 4, 3).requires_grad_()),
    "addmm": lambda x: torch.sparse.addmm(dense(x, 5, 3), x, dense(x, 4, 3), beta=2, alpha=0.5),
    "dense": lambda x: x.to_dense(),
    "sum": lambda x: x.sum(),
    "scaled": lambda x: (x * 3).to_dense(),
}
ONLY_COO = {
    "transposed": lambda x: torch.sparse.mm(x.t(), dense(x, 5, 2)),
    "row_sums": lambda x: torch.sparse.sum(x, 1).to_dense(),
    "softmax": lambda x: torch.sparse.softmax(x, 1).to_dense(),
    "log_softmax": lambda x: torch.sparse.log_softmax(x, 0).to_dense(),
    "by_sparse": lambda x: torch.sparse.mm(x, matrix(x.device, shape=(4, 6))).to_dense(),
    "added": lambda x: (x + matrix(x.device, seed=3)).to_dense(),
    "times_coalesced": lambda x: (x * matrix(x.device, seed=3)).to_dense().exp(),
    "times_as_many": lambda x: (x * repeated(x.device, shift=1)).to_dense().exp(),
    "values": lambda x: x.coalesce().values(),
}
ONLY_CSR = {
    **{
        reduce: lambda x, reduce=reduce: torch.sparse.mm(x, dense(x, 4, 3), reduce)
        for reduce in ("mean", "amax", "amin")
    },
    "sampled": lambda x: torch.sparse.sampled_addmm(x, dense(x, 5, 2), dense(x, 2, 4)).to_dense(),
}


@pytest.mark.parametrize(
    ("layout", "name"),
    [(COO, name) for name in ANY | ONLY_COO] + [(CSR, name) for name in ANY | ONLY_CSR],
)
def test_values_and_gradients(layout, name):
    def run(device):
        x = (repeated(device) if layout == COO else matrix(device, layout)).requires_grad_()
        y = (ANY | ONLY_COO | ONLY_CSR)[name](x)
        return y, *torch.autograd.grad(y.sin().sum(), x)

    assert_native(run)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_and_sums_with_other_tensors(layout):
    def run(device):
        x, y = matrix(device, layout), matrix(device, layout, seed=3)
        weight = dense(x, 4, 3).requires_grad_()
        (gradient,) = torch.autograd.grad((x @ weight).sin().sum(), weight)
        results = [gradient, dense(x, 2, 5) @ x]
        if layout != CSC:
            results += [x @ dense(x, 4), x + y, x * y, dense(x, 5, 4) + x, x * dense(x, 5, 4)]
        if layout == CSR:
            results.append(x + dense(x, 5, 4))
        return [*results, dense(x, 5, 4).sparse_mask(x)]

    assert_native(run)


def test_a_product_reads_nothing_and_stops_compiling():
    def step(count):
        indices = torch.stack([torch.arange(count) % 50, torch.arange(count) % 7])
        x = torch.sparse_coo_tensor(indices.to(DEVICE), sample(count).to(DEVICE), (50, 7))
        return (x @ dense(x, 7, 3)).cpu()

    for count in range(33, 38):
        step(count)
    with counting() as moved:
        step(38), step(39)
    assert (moved["programs"], moved["host_reads"]) == (0, 2)


def test_another_op_falls_back_with_a_warning():
    def run(device):
        return matrix(device).index_select(0, torch.tensor([4, 0], device=device)).to_dense()

    with counting() as moved, pytest.warns(UserWarning, match="index_select.*runs on the CPU"):
        assert_matches_cpu(run)
    assert moved["fallbacks"] == 1


def malformed_coo(row, column, **options):
    indices = torch.tensor([[0, row], [1, column]], device=DEVICE)
    return torch.sparse_coo_tensor(indices, torch.ones(2, device=DEVICE), (3, 3), **options)


def malformed_csr(offsets, columns, **options):
    parts = (torch.tensor(part, device=DEVICE) for part in (offsets, columns, [1.0, 2.0]))
    return torch.sparse_csr_tensor(*parts, (3, 3), **options)


@pytest.mark.filterwarnings("ignore:.*runs on the CPU")
@pytest.mark.parametrize(
    "make",
    [
        lambda **options: malformed_coo(3, 0, **options),
        lambda **options: malformed_coo(0, 3, **options),
        lambda **options: malformed_coo(-1, 0, **options),
        lambda **options: malformed_csr([0, 1, 1, 2], [0, 3], **options),
        lambda **options: malformed_csr([0, 1, 1, 2], [-1, 0], **options),
        lambda **options: malformed_csr([0, 2, 1, 2], [0, 1], **options),
        lambda **options: malformed_csr([0, 1, 1, 5], [0, 1], **options),
        lambda **options: malformed_csr([1, 1, 1, 2], [0, 1], **options),
    ],
)
def test_malformed_indices_raise(make):
    with pytest.raises(RuntimeError):
        make(check_invariants=True)
    for use in (
        torch.Tensor.to_dense,
        lambda x: x @ dense(x, 3, 2),
        lambda x: x.to_sparse_csc(),
        lambda x: x.to_sparse_bsr((1, 1)),
    ):
        with pytest.raises((IndexError, ValueError, RuntimeError), match=r"ind|offset|bounds"):
            use(make()).cpu()
