"""The steps that programs are made of. Each draws its operands and gives an expression.

A step must have one right answer, up to rounding: sorts are stable, writes do not collide, and a
float is clamped before it becomes an integer.
"""

import torch

from tests.hunter.builder import FLOAT, NUMBER, REAL, require

OPERATIONS = []


def operation(weight):
    def register(function):
        OPERATIONS.extend([function] * weight)
        return function

    return register


def along(dim, index):
    return f"[{':, ' * dim}{index}]"


def with_size(x, dim, size):
    return [size if d == dim else x.size(d) for d in range(x.rank)]


def number(b, x):
    return b.choice(2, 0, 3, 1) if x.category() > FLOAT else b.choice(1.7, -2, 0, 0.1, 300.0)


# Elementwise ops.


@operation(3)
def unary(b):
    x = b.tensor(FLOAT)
    name = b.choice(
        *("neg", "abs", "relu", "exp", "log", "sqrt", "tanh", "sigmoid", "square", "reciprocal"),
        *("floor", "sign", "isnan", "rsqrt", "log1p"),
    )
    return b.choice(f"{x}.{name}()", f"{x}.{name}()", f"{x}.pow(2.5)", f"{x}.clamp(-1, 0.5)")


@operation(4)
def binary(b):
    x = b.tensor(NUMBER)
    y = number(b, x) if b.flag(3) else b.like(x, broadcasts=True)
    sign = b.choice("+", "*", "-", "/", "*", ">", "==")
    return f"{x} {sign} {y}"


@operation(2)
def select(b):
    x = b.tensor(NUMBER)
    y = b.like(x, broadcasts=True)
    return b.choice(
        f"torch.where({x} > 0, {x}, {y})",
        f"torch.maximum({x}, {y})",
        f"{x}.masked_fill({y} > 0, {number(b, x)})",
        f"{x} * ({y} > 0)",
    )


@operation(1)
def centre(b):
    """One value with two readers."""
    x = b.tensor(FLOAT)
    y = b.let(f"{x} * {b.choice(1.7, 1e4, 0.3)}")
    return f"({y} - {y}.{b.choice('amin', 'amax')}({b.dim(x)}, True)).{b.choice('sqrt', 'sign')}()"


@operation(1)
def convert(b):
    x = b.tensor(REAL)
    dtype = b.choice(torch.float32, torch.int32, torch.bool, torch.bfloat16, torch.float64)
    if x.category() == FLOAT and dtype == torch.int32:
        return f"{x}.nan_to_num().clamp(-99, 99).int()"
    return f"{x}.to({dtype})"


@operation(2)
def from_sizes(b):
    x = b.tensor(NUMBER)
    dim = b.dim(x)
    positions = f"torch.arange({x}.size(-1), device={x}.device)"
    return b.choice(
        f"{x} + {positions}",
        f"{x} * {x}.size({dim})",
        f"{x}.{b.choice('tril', 'triu')}({b.integer(-2, 2)})",
        f"{x}.new_full(({x}.size({dim}), 2), 3)",
    )


# Reductions, scans and sorts.


@operation(5)
def reduce(b):
    x = b.tensor(REAL)
    name = b.choice("sum", "amax", "amin", "mean", "any", "all", "sum", "logsumexp", "var")
    return f"{x}.{name}({b.dims(x)}, keepdim={b.flag()})"


@operation(2)
def reduce_along(b):
    x = b.tensor(NUMBER)
    dim = b.dim(x)
    forms = ("argmax({})", "argmin({})", "max({})[0]", "min({})[1]", "prod({})", "norm(dim={})")
    return f"{x}.{b.choice(*forms).format(dim)}"


@operation(2)
def normalize(b):
    x = b.tensor(FLOAT)
    return b.choice(
        f"{x}.softmax({b.dim(x)})",
        f"{x}.log_softmax({b.dim(x)})",
        f"F.layer_norm({x}, {x}.shape[-1:])",
        f"F.batch_norm({x}, None, None, training=True)",
    )


@operation(2)
def scan(b):
    x = b.tensor(NUMBER)
    forms = ("cumsum({})", "cummax({})[0]", "cummin({})[1]", "cumsum({})")
    return f"{x}.{b.choice(*forms).format(b.dim(x))}"


@operation(2)
def sort(b):
    x = b.tensor(NUMBER)
    return f"{x}.sort(dim={b.dim(x)}, descending={b.flag()}, stable=True)[{b.integer(0, 1)}]"


@operation(2)
def top(b):
    x = b.tensor(NUMBER)
    dim = b.dim(x)
    return b.choice(
        f"{x}.detach().topk({b.integer(1, 3)}, {dim}, {not b.flag(3)})[0]",
        f"{x}.detach().topk(2, {dim})[0]",
        f"{x}.detach().median({dim})[0]",
    )


# Products and windows.


@operation(3)
def product(b):
    x = b.tensor(FLOAT)
    if b.flag(4):
        return f"{x} @ {b.like(x)}{'.mT' if x.rank > 1 else ''}"
    batch = x.sizes()[:-2] if b.flag() else []
    return f"{x} @ {b.input([*batch, x.size(-1), b.size()], x.dtype)}"


@operation(2)
def loop(b):
    """Ops that are lowered to a loop."""
    if b.flag():
        rows = b.choice("n", "m", "3 * n")
        x, experts = (b.input(sizes, torch.float32) for sizes in ([rows, 4], [3, 4, 8]))
        ends = f"(torch.tensor([1, 3, 4]) * len({x}) // 4).int().to({x}.device)"
        return f"torch._grouped_mm({x}.contiguous(), {experts}.contiguous(), {ends}) * 2"
    sizes = [b.size() for _ in range(b.integer(1, 2))]
    x, y = (f"({b.input(sizes, torch.int64)} % 1000)" for _ in range(2))
    boundaries = f"torch.arange(0, 1000, 3).to({x}.device)"
    return b.choice(f"{x}.gcd({y})", f"{x} ** ({y} % 5)", f"torch.bucketize({x}, {boundaries})")


@operation(1)
def library_call(b):
    """Ops that XLA takes whole. Small integers give them exact results."""
    batch = b.choice(["n"], ["n", "m"], ["2", "m"])
    x, y = (f"({b.input([*batch, 4, 4], torch.int64)} % 3).float()" for _ in range(2))
    lower = b.let(f"{x}.tril(-1) + torch.eye(4).to({x}.device)")
    result = b.choice(
        f"torch.view_as_real(torch.fft.fft({y}))",
        f"torch.linalg.cholesky({lower} @ {lower}.mT)",
        f"torch.linalg.solve_triangular({lower}, {y}, upper=False)",
    )
    return f"{result}.round().int()"


@operation(1)
def large_convolution(b):
    """On the CPU plugin, most of the smaller ones become products."""
    x, weight = (b.input(sizes, torch.float32) for sizes in ([2, 2, "n + 6", 9], [3, 2, 3, 2]))
    return f"F.conv2d({x}, {weight}, stride={b.integer(1, 2)}, padding=({b.integer(0, 1)}, 0))"


@operation(4)
def convolution(b):
    x = b.tensor(FLOAT, (3, 3, 4))
    count, channels = x.rank - 2, x.size(1)
    require(any(x.varies(dim) for dim in range(-count, 0)) or b.flag(3))
    groups = b.choice(1, 1, int(channels)) if channels.isdigit() else 1
    per_group = channels if groups == 1 else 1
    kernel = [b.choice(2, 3, 1, 3, "m") for _ in range(count)]
    stride, dilation = ([b.choice(1, 1, 2, 3) for _ in range(count)] for _ in range(2))
    options = f"stride={stride}, padding={b.integers(count, 0, 2)}, {dilation=}, {groups=}"
    if b.flag(4):
        weight = b.input([channels, b.integer(1, 2), *kernel], x.dtype)
        return f"image(F.conv_transpose{count}d({x}, {weight}, {options}))"
    weight = b.input([groups * b.integer(1, 3), per_group, *kernel], x.dtype)
    return f"F.conv{count}d({x}, {weight}, {options})"


@operation(2)
def long_kernel(b):
    """A kernel whose length varies needs an input that is longer at every size."""
    x, weight = (b.input([b.integer(1, 2), 2, size], b.dtype) for size in ("n + m", "m"))
    return f"F.conv1d({x}, {weight}, stride={b.integer(1, 2)})"


@operation(5)
def pool(b):
    x = b.tensor(FLOAT, (2, 3, 4))
    count = 2 if x.rank == 4 else b.integer(1, x.rank - 1)
    require(any(x.varies(dim) for dim in range(-count, 0)))
    window = [b.choice(2, 3, 2, 3, 1, 4) for _ in range(count)]
    stride = [b.choice(1, 1, 2, 3) for _ in range(count)]
    padding = [b.integer(0, size // 2) for size in window]
    common = f"{window}, {stride}, {padding}, ceil_mode={b.flag(4)}"
    if b.flag():
        return f"F.avg_pool{count}d({x}, {common}, count_include_pad={not b.flag(3)})"
    indices = ", return_indices=True)[1]" if b.flag(4) else ")"
    dilation = b.choice(1, 1, 2)
    source = x if dilation == 1 else f"wider_than_one({x}, {count})"
    return f"F.max_pool{count}d({source}, {common}, dilation={dilation}{indices}"


@operation(1)
def fractional_pool(b):
    """In 16 bits, it is the one op that rounds with `reduce_precision`."""
    x = b.input(["n", 2, 5, 6], b.choice(b.dtype, torch.bfloat16))
    samples = f"{b.input(['n', 2, 2], x.dtype)}.detach().nan_to_num().abs().clamp(max=0.9)"
    return f"F.fractional_max_pool2d({x}, 2, {b.integers(2, 2, 3)}, _random_samples={samples})"


@operation(1)
def resample(b):
    x = b.tensor(FLOAT, (3, 4))
    return b.choice(
        f"F.interpolate({x}, scale_factor=2.0)",
        f"F.adaptive_avg_pool{x.rank - 2}d({x}, {b.integer(1, 3)})",
        f"F.unfold({x}, 2, padding={b.integer(0, 1)}, stride={b.integer(1, 2)})",
    )


@operation(1)
def attention(b):
    q = b.tensor(FLOAT, (4,))
    # For most layouts and masks, the CPU computes 16-bit attention in float32 throughout.
    require(q.dtype.itemsize > 2)
    k, v = (b.input(with_size(q, 2, "m"), q.dtype) for _ in range(2))
    option = b.choice("", ", is_causal=True", None)
    if option is None:
        option = f", {b.input([b.choice(q.size(2), 1), 'm'], q.dtype)}"
    return f"F.scaled_dot_product_attention({q}, {k}, {v}{option})"


@operation(1)
def attention_in_blocks(b):
    """It takes over 2,048 queries and keys, which is slow."""
    q, k, v = (b.input([1, 1, size, 2], torch.float32) for size in "nmm")
    longer = ", ".join(f"F.pad({x}, (0, 0, 2049, 0))" for x in (q, k, v))
    return f"F.scaled_dot_product_attention({longer}, is_causal={b.flag()})[:, :, 2047:].clone()"


# Movement and indexing.


@operation(3)
def concatenate(b):
    x = b.tensor()
    dim = b.dim(x)
    if b.flag(5):
        return f"torch.stack([{x}, {b.like(x)}], {dim})"
    pieces = [x]
    for _ in range(b.integer(1, 3)):
        piece = b.like(x) if b.flag(3) else b.input(with_size(x, dim, b.size()), x.dtype)
        pieces.insert(b.integer(0, len(pieces)), piece)
    return f"torch.cat([{', '.join(map(str, pieces))}], {dim})"


@operation(3)
def pad(b):
    x = b.tensor(NUMBER)
    count = 2 * b.integer(1, min(x.rank, 2))
    if b.flag(4):
        mode = b.choice("reflect", "replicate", "circular")
        return f"F.pad({x}, {b.integers(count, 0, 2)}, {mode!r})"
    amounts = [b.choice(1, 0, 2, -1, 3, f"{x}.size({b.dim(x)})") for _ in range(count)]
    return f"F.pad({x}, [{', '.join(map(str, amounts))}], value={number(b, x)})"


@operation(3)
def rearrange(b):
    x = b.tensor()
    return b.choice(
        f"{x}.flip({b.dims(x)})",
        f"{x}.roll({b.integer(-3, 3)}, {b.dim(x)})",
        f"{x}.flip({b.dims(x)})",
        f"{x}.repeat({b.integers(x.rank, 1, 2)})",
        f"{x}.repeat_interleave(2, {b.dim(x)})",
    )


@operation(1)
def lay_out(b):
    x = b.tensor()
    if x.rank == 4 and b.flag():
        return f"{x}.contiguous(memory_format=torch.channels_last)"
    return b.choice(f"{x}.clone()", f"{x}.contiguous()")


@operation(3)
def gather(b):
    x = b.tensor()
    dim, form = b.dim(x), b.integer(0, 3)
    if form == 0:
        return f"{x}.index_select({dim}, {b.index([b.size()], x, dim)})"
    if form == 1:
        return f"{x}.gather({dim}, {b.index(with_size(x, dim, b.size()), x, dim)})"
    index = b.index([b.size(), b.size()], x, dim)
    if form == 2 and (x.rank, dim, x.category()) == (2, 0, FLOAT):
        return f"F.embedding({index}, {x})"
    return f"{x}{along(dim, f'{index} - {x}.size({dim})')}"


@operation(3)
def scatter(b):
    x = b.tensor(NUMBER)
    dim, size = b.dim(x), b.size()
    sizes = with_size(x, dim, size)
    source = b.input(sizes, x.dtype)
    if b.flag(3):
        return f"{x}.index_add({dim}, {b.index([size], x, dim)}, {source})"
    index = b.index(sizes, x, dim)
    return b.choice(
        f"{x}.scatter_add({dim}, {index}, {source})",
        f"{x}.scatter({dim}, {index}, 3)",
        f"{x}.scatter_reduce({dim}, {index}, {source}, 'amax')",
    )


@operation(1)
def cross_entropy(b):
    x = b.tensor(FLOAT, (2, 3))
    labels = b.index([x.size(0), *x.sizes()[2:]], x, 1)
    return f"F.cross_entropy({x}, {labels}, reduction={b.choice('mean', 'none')!r})"


# Views and writes.


def sliced(b, x):
    dim = b.dim(x)
    start, end = b.choice("", 1, 2, -2, f"{x}.size({dim}) // 2"), b.choice("", "", -1, 2, 3)
    return f"{x}{along(dim, f'{start}:{end}:{b.choice(1, 1, 1, 2, 3)}')}"


def reshaped(b, x):
    dim = b.dim(x)
    return b.choice(
        f"{x}.flatten({min(dim, x.rank - 2)}, {min(dim + 1, x.rank - 1)})",
        f"{x}.flatten()",
        f"{x}.reshape({x}.shape[::-1])",
        f"{x}.reshape(-1, {x}.size({dim}))",
        f"{x}.unflatten({dim}, {b.choice((2, -1), (-1, 2))})",
    )


def other_view(b, x):
    dim, other = b.dim(x), b.dim(x)
    pieces = b.integer(2, 3)
    return b.choice(
        f"{x}.select({dim}, {b.choice(0, -1, 1)})",
        f"{x}.permute({b.permutation(x.rank)})",
        f"{x}.chunk({pieces}, {b.choice(-1, dim)})[{b.integer(0, pieces - 1)}]",
        f"{x}.unsqueeze({dim}).expand(*{x}.shape[:{dim}], {x}.size({other}), *{x}.shape[{dim}:])",
        f"{x}.unfold({dim}, {b.integer(1, 3)}, {b.integer(1, 3)})",
        f"{x}.diagonal({b.integer(-1, 1)}, {dim}, {(dim + 1) % x.rank})",
    )


def complex_view(b, x):
    if x.dtype.is_complex:
        return b.choice(f"{x}.conj()", f"{x}.real", f"{x}.conj().imag", f"{x}.imag")
    require(x.dtype in (torch.float32, torch.float64))
    return f"torch.view_as_complex({x}.unflatten(-1, (-1, 2)))"


def view_of(b, x):
    require(x.rank > 0)
    if x.dtype.is_complex and b.flag():
        return complex_view(b, x)
    return b.choice(sliced, other_view, reshaped, sliced, other_view)(b, x)


@operation(6)
def view(b):
    return view_of(b, b.tensor())


@operation(2)
def reshape(b):
    return reshaped(b, b.tensor(ranks=(2, 3, 4)))


@operation(2)
def as_complex(b):
    x = b.tensor(FLOAT) if b.flag() else b.input([b.size(), "n"], torch.complex64)
    return view_of(b, b.let(complex_view(b, x)))


@operation(3)
def as_strided(b):
    """Rows may start anywhere, so that they run over the ends of the base's rows."""
    x = b.input(["n", 6], b.dtype)
    sizes = f"({x}.size(0) - 1, {b.integer(2, 3)})"
    return f"{x}.as_strided({sizes}, ({b.integer(3, 6)}, 1), {b.integer(0, 5)})"


def other_dtype(b, x):
    # A bool that is neither 0 nor 1 has no defined value.
    require(x.dtype != torch.bool)
    return b.choice(torch.uint8, torch.int32, torch.int16, torch.int64, torch.float32)


@operation(2)
def reinterpret(b):
    x = b.tensor()
    if x.dtype == torch.bool:
        return f"{x}.view(torch.uint8).clone()"
    return f"{x}.detach().view({other_dtype(b, x)})"


def writable(b, x):
    if b.gradients:  # Autograd may have saved it.
        x = b.let(f"{x}.clone()")
    for _ in range(b.choice(1, 0, 1, 2)):
        x = b.let(view_of(b, x))
    require(not x.overlaps_itself())
    return x


@operation(5)
def write(b):
    x = writable(b, b.tensor())
    form = b.integer(0, 3) if x.category() <= NUMBER else b.integer(0, 1)
    if form == 0:
        b.do(f"{x}.fill_({number(b, x)})")
    elif form == 1:
        b.do(f"{x}.copy_({b.like(x, broadcasts=True)}.clone())")
    elif form == 2:
        b.do(f"{x}.{b.choice('add_', 'mul_')}({number(b, x)})")
    else:
        b.do(f"{x}.masked_fill_({x} > 0, {number(b, x)})")


@operation(3)
def write_in_another_order(b):
    """An order differs from its inverse only from three dimensions on."""
    x = b.tensor(NUMBER, (3, 4))
    x = b.let(f"{x}.clone()") if b.gradients else x
    part = b.let(sliced(b, b.let(f"{x}.movedim({b.choice('0, -1', '-1, 0')})")))
    require(not part.overlaps_itself())
    b.do(f"{part}.copy_({b.input(part.sizes(), part.dtype)})")


@operation(3)
def write_from_itself(b):
    """A compiler that updates in place must not read what it has already written."""
    x = writable(b, b.tensor(NUMBER))
    dim = b.dim(x)
    backwards = f"torch.arange({x}.size({dim}), device={x}.device).flip(0)"
    b.do(
        b.choice(
            f"{x}.copy_({x}.flip({dim}))",
            f"{x}.copy_({x}.mT.clone())",
            f"{x}{along(dim, '1:')}.add_({x}{along(dim, ':-1')}.clone())",
            f"{x}.sub_({x}{along(dim, ':1')}.clone())",
            f"{x}{along(dim, backwards)} = {x} * 2",
            f"{x}{along(dim, f'{backwards}[:1]')} = {x}{along(dim, '-1:')}.flip(-1)",
            f"{x}.index_add_({dim}, {backwards}, {x}.clone())",
        )
    )


@operation(2)
def write_as_other_dtype(b):
    x = writable(b, b.tensor())
    dtype = b.choice(other_dtype(b, x), torch.bool)
    index = b.choice(":2", "1:", "::2", "-1")
    b.do(f"{x}.detach().view({dtype})[..., {index}].fill_({b.integer(0, 1)})")
