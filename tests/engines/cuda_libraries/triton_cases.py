"""Kernels that between them use each kind of TTIR op. Each takes `x`, and writes to `out`."""

import torch
import triton
import triton.language as tl

CASES = {}


def case(grid, dtype=torch.float32, size=1024):
    def add(kernel):
        CASES[kernel.fn.__name__] = kernel, grid, dtype, size
        return kernel

    return add


@triton.jit
def tile(size: tl.constexpr):
    return tl.arange(0, size)[:, None] * size + tl.arange(0, size)[None, :]


@case((2, 3, 2))
@triton.jit
def masks_and_grids(x, out, n):
    program = tl.program_id(0) + 2 * tl.program_id(1) + 6 * tl.program_id(2)
    at = program * 64 + tl.arange(0, 64)
    loaded = tl.load(x + at * 2, at < n * 40, other=-3)
    tl.store(out + at, tl.exp2(loaded) + tl.num_programs(1), at % 3 != 0)


@case((2, 2))
@triton.jit
def block_pointers(x, out, n):
    row, column = tl.program_id(0) * 16, tl.program_id(1) * 16
    a = tl.make_block_ptr(x, (30, 27), (32, 1), (row, 0), (16, 16), (1, 0))
    b = tl.make_block_ptr(x, (27, 30), (1, 32), (0, column), (16, 16), (0, 1))
    total = tl.zeros((16, 16), tl.float32)
    for _ in range(0, 27, 16):
        left = tl.load(a, boundary_check=(0, 1), padding_option="zero")
        total = tl.dot(left, tl.load(b, boundary_check=(0, 1), padding_option="zero"), total)
        a, b = tl.advance(a, (0, 16)), tl.advance(b, (16, 0))
    c = tl.make_block_ptr(out, (30, 30), (32, 1), (row, column), (16, 16), (1, 0))
    tl.store(c, total, boundary_check=(0, 1))


@triton.jit
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


@case((2,))
@triton.jit
def reductions_and_scans(x, out, n):
    v = tl.load(x + tl.program_id(0) * 256 + tile(16))
    _, running = tl.associative_scan((tl.sigmoid(v), v), 1, compose)
    rest = tl.cumsum(v, 0, reverse=True) + tl.argmax(v, 1)[:, None] + tl.min(v, 0)[None, :]
    tl.store(out + tl.program_id(0) * 256 + tile(16), running + tl.trans(rest))


@case((1,), torch.int32)
@triton.jit
def integers_and_tiles(x, out, n):
    at = tl.arange(0, 64)
    v = tl.load(x + at)
    unsigned = v.to(tl.uint32)
    mixed = (
        v // 7 + v % 5 + (v >> 2) + (unsigned >> 3) + tl.umulhi(unsigned, unsigned) + (unsigned > 9)
    )
    low, high = tl.split(tl.reshape(tl.sort(v), (32, 2)))
    tl.store(out + at, mixed + tl.reshape(tl.join(high, low), (64,)) + tl.gather(v, 63 - at, 0))
    tl.store(out + 64 + at, tl.histogram(tl.abs(v) % 64, 64))


@case((4,))
@triton.jit
def random_numbers(x, out, n):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + at, tl.rand(n, at) + tl.randn(n + 1, at))


@triton.jit(noinline=True)
def collatz(value):
    if value % 2 == 0:
        return value // 2
    return 3 * value + 1


@case((37,), torch.int32)
@triton.jit
def loops_on_data(x, out, n):
    program = tl.program_id(0)
    if program % 5 == 4:
        return
    value, steps = tl.abs(tl.load(x + program)) + 1, 0
    while value != 1:
        value, steps = collatz(value), steps + 1
    for i in range(program, steps, 3):
        if i % 2:
            value += tl.load(x + i)
    tl.store(out + program, value)


@case((9,))
@triton.jit
def atomics(x, out, n):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    v = tl.load(x + at)
    tl.atomic_add(out + at % 7, v, v > -1)
    tl.atomic_max(out + 8 + at % 5, v)
    tl.atomic_min(out + 16 + at % 3, v)
    ticket = tl.atomic_add(out + 32, 1.0).to(tl.int32)
    tl.store(out + 64 + ticket, tl.sum(v))


@case((20,))
@triton.jit
def a_lock(x, out, n):
    lock, at = (out + 100).to(tl.pointer_type(tl.int32)), tl.arange(0, 32)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(out + at, tl.load(out + at) * 0.5 + tl.load(x + tl.program_id(0) * 32 + at))
    tl.atomic_xchg(lock, 0)


@case((4,), torch.float16)
@triton.jit
def pointers_that_are_chosen(x, out, n):
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    source, target = x, out
    for _ in range(tl.program_id(0)):
        tl.store(target + at, tl.load(source + at) * 2)
        source, target = target, source
    tl.store(out + 512 + at, tl.load(x.to(tl.pointer_type(tl.uint8)) + 2 * at + 1).to(tl.float16))


def run_all(device):
    results = {}
    for name, (kernel, grid, dtype, size) in CASES.items():
        x = torch.randn(size, generator=torch.Generator().manual_seed(0))
        x = (x if dtype.is_floating_point else x * 40).to(device, dtype)
        out = torch.zeros_like(x)
        kernel[grid](x, out, 11)
        results[name] = x.cpu(), out.cpu()
    return results
