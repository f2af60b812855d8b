"""Products, distances and transforms: what OpInfo leaves out."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, assert_matches_cpu, counting, sample, sync

pytestmark = pytest.mark.filterwarnings("error:.*runs on the CPU")


def offsets(ends, device):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def test_a_beta_of_zero_ignores_nan():
    def run(device):
        bias, x = torch.full((3, 3), torch.nan, device=device), sample(3, 3).to(device)
        return torch.addmm(bias, x, x, beta=0), torch.addr(bias, x[0], x[1], beta=0)

    assert_matches_cpu(run)


def test_new_factors_compile_nothing():
    x = sample(4, 4).to(DEVICE)
    torch.addmm(x, x, x, beta=0.5, alpha=2.0).cpu()
    with counting() as moved:
        torch.addmm(x, x, x, beta=0.25, alpha=3.0).cpu()
    assert moved["programs"] == 0


def test_products_see_lazy_conjugates():
    def run(device):
        x = torch.complex(sample(3, 3), sample(3, 3, seed=1)).to(device)
        solved = torch.linalg.solve_triangular(x.mH, x.conj(), upper=True)
        return x.mH @ x, torch.addmm(x.conj(), x, x.conj()), x[0].conj().dot(x[1]), solved

    assert_matches_cpu(run)


def test_out_dtype_keeps_the_float32_sum():
    x = sample(8, 8).bfloat16()
    product = torch.mm(x.to(DEVICE), x.to(DEVICE), out_dtype=torch.float32)
    torch.testing.assert_close(product.cpu(), x.float() @ x.float())


def test_integer_weights():
    def run(device):
        a, b = ((sample(24, 32, seed=i) * 40).to(torch.int8).to(device) for i in range(2))
        x, scales = sample(5, 32).to(device), (sample(24) / 100).to(device)
        return torch._int_mm(a, b.T), torch._weight_int8pack_mm(x, a, scales)

    assert_matches_cpu(run)


@pytest.mark.parametrize("shapes", [((), ()), ((4, 1), (1, 8))], ids=["tensorwise", "rowwise"])
def test_float8_product(shapes):
    def run(device):
        a = sample(4, 16).to(torch.float8_e4m3fn).to(device)
        b = sample(8, 16, seed=1).to(torch.float8_e5m2).to(device).T
        scales = [sample(*shape, seed=2).to(device) for shape in shapes]
        return torch._scaled_mm(a, b, *scales, bias=sample(8).to(device), out_dtype=torch.float32)

    assert_matches_cpu(run)


def test_a_float8_result_saturates():
    def run(device):
        a, scale = sample(4, 16).to(torch.float8_e4m3fn).to(device), torch.tensor(50.0).to(device)
        return torch._scaled_mm(a, a.T, scale, scale).float()

    assert_matches_cpu(run)


@pytest.mark.parametrize(
    "left, right", [((72, 8), (4, 8, 12)), ((4, 12, 8), (8, 72)), ((8, 72), (72, 12))]
)
def test_grouped_product_and_its_gradients(left, right):
    def run(device):
        a, b = (sample(*shape).to(device).requires_grad_() for shape in (left, right))
        product = torch._grouped_mm(a, b, offsets([4, 4, 60, 72], device))
        return product, *torch.autograd.grad(product, (a, b), sample(*product.shape).to(device))

    assert_matches_cpu(run)


def test_a_new_routing_neither_compiles_nor_reads():
    x, experts = sample(32, 8).to(DEVICE), sample(3, 8, 4).to(DEVICE)
    first, second = offsets([1, 20, 32], DEVICE), offsets([0, 9, 30], DEVICE)
    product = torch._grouped_mm(x, experts, first)
    with counting() as moved:
        product = torch._grouped_mm(x, experts, second)
    assert (moved["programs"], moved["host_reads"]) == (0, 0)
    assert not product.cpu()[30:].any()


def test_nan_stays_in_its_group():
    x = sample(16, 4)
    x[5] = torch.nan
    x = x.to(DEVICE)
    product = torch._grouped_mm(x.T, x, offsets([4, 8, 16], DEVICE)).cpu()
    assert product.isnan().flatten(1).any(1).tolist() == [False, True, False]


def test_decreasing_offsets_raise():
    x, experts = sample(32, 8).to(DEVICE), sample(3, 8, 4).to(DEVICE)
    with pytest.raises(RuntimeError, match="must not be negative or decrease, got 7"):
        torch._grouped_mm(x, experts, offsets([20, 7, 32], DEVICE)).cpu()
        sync()


def test_pdist_finds_every_pair_of_many_rows():
    assert_matches_cpu(lambda device: torch.pdist(sample(1500, 1).to(device), 1))


def test_transforms_of_more_than_three_dimensions():
    def run(device):
        x = sample(2, 3, 4, 3, 5).to(device)
        return torch.fft.fftn(x), torch.fft.irfftn(torch.fft.rfftn(x), x.shape)

    assert_matches_cpu(run)


def float8_product(a, b):
    one = torch.ones((), device=a.device)
    a, b = (t.to(torch.float8_e4m3fn) for t in (a, b.T.contiguous()))
    return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32)


def attention(a, b):
    a, b = a[None, None], b[None, None]
    return F.scaled_dot_product_attention(a, b, b)


PRODUCTS = {
    "mm": torch.mm,
    "bmm": lambda a, b: a.view(2, 16, 32) @ b.view(2, 32, 16),
    "linear": F.linear,
    "attention": attention,
    "convolution": lambda a, b: F.conv1d(a[None], b[..., None]),
    "channels last": lambda a, b: F.conv1d(a.T[None], b[..., None]),
    "int8 weight": lambda a, b: torch._weight_int8pack_mm(a, b.to(torch.int8), b[0]),
    "float8": float8_product,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_narrow_factor_computed_from_a_transpose(name, dtype):
    def run(device):
        a, b = ((sample(32, 32, seed=i) * 2).round().to(dtype).to(device) for i in range(2))
        return PRODUCTS[name]((-a.T).contiguous(), b)

    assert_matches_cpu(run, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize(("setting", "passes"), [("highest", 3), ("high", 3), ("medium", 1)])
def test_a_float16_product_asks_for_no_more_passes_than_it_needs(setting, passes):
    a = sample(3, 11 + len(setting)).half().to(DEVICE)
    before = torch.get_float32_matmul_precision()
    torch.tpu.synchronize()
    torch.set_float32_matmul_precision(setting)
    try:
        (a @ a.T).cpu()
    finally:
        torch.set_float32_matmul_precision(before)
    (product,) = re.findall(r"stablehlo\.dot_general.*", torch.tpu.programs()[-1].stablehlo())
    assert re.search(r": \(tensor<[\dx]+f16>", product)
    assert (6 if "HIGHEST" in product else 3 if "HIGH" in product else 1) == passes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 4])
def test_a_few_rows_against_a_large_weight(rows, dtype):
    def products(device):
        x = sample(256, rows).to(device, dtype).T.requires_grad_()
        weight = (sample(320, 256) / 16).to(device, dtype).requires_grad_()
        y = F.linear(x * 2, weight).T
        return y, y.T @ weight, *torch.autograd.grad(y, (x, weight), y)

    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    assert_matches_cpu(products, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("p", [0, 1, 2, 3, torch.inf])
def test_distances_of_many_pairs_do_not_store_every_difference(p):
    def distances(device):
        x, y = (sample(2, n, 40, seed=n).to(device).requires_grad_() for n in (150, 200))
        result = torch.cdist(x, y, p, "donot_use_mm_for_euclid_dist")
        return result, *torch.autograd.grad(result.sum(), (x, y))

    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    assert_matches_cpu(distances, atol=1e-3)
    assert torch.tpu.max_memory_allocated() - before < 2 * 150 * 200 * 40
