"""Tiny kernels, each of which the stock interpreter gets wrong. `selftest` knows the right answers."""

# Triton reads a kernel's annotations as types of its own.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def cast(source, target, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    tl.store(target + lanes, tl.load(source + lanes).to(target.dtype.element_ty))


@triton.jit
def square_matrix(source, target):
    cells = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    matrix = tl.load(source + cells)
    tl.store(target + cells, tl.dot(matrix, matrix))


@triton.jit
def arithmetic(source, target):
    lanes = tl.arange(0, 4)
    x = tl.load(source + lanes)
    tl.store(target + lanes, tl.where(x < x * x, tl.fma(x, x, -x) + 0.5, tl.sum(x)))


@triton.jit
def connectives(target):
    lanes = tl.arange(0, 4)
    tl.store(target + lanes, (lanes > 0 and lanes < 3) + 2 * (lanes < 1 or lanes > 2) + 4 * min(lanes, 1))


@triton.jit
def scalar_arguments(target, fraction, narrow, wide: tl.int64):
    tl.store(target, (fraction + 1.0) - 1.0)
    tl.store(target + 1, narrow * narrow)
    tl.store(target + 2, wide * wide)
    for counter in range(narrow, narrow + 1):
        tl.store(target + 3, counter * counter)


@triton.jit
def log1p(source, target):
    tl.store(target, libdevice.log1p(tl.load(source)))
