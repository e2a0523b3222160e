"""`tl.reduce` and `tl.associative_scan`, on whole blocks. The stock ones add bfloat16's raw bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import triton.language as tl
from triton import JITFunction

from vllm_harness.kernels.interpreter.errors import DivergentBranch
from vllm_harness.kernels.interpreter.floats import Array
from vllm_harness.kernels.interpreter.values import Handle, numbers_of, rounded_to, tensor_class

Blocks: TypeAlias = tl.tensor | tuple[tl.tensor, ...]
Axis: TypeAlias = int | tl.constexpr

_UFUNCS: dict[object, np.ufunc] = {
    tl.standard._sum_combine.fn: np.add,
    tl.standard._prod_combine.fn: np.multiply,
    tl.standard._elementwise_max.fn: np.fmax,
    tl.standard._elementwise_min.fn: np.fmin,
}


def _at_once(function: JITFunction, dtype: tl.dtype) -> np.ufunc | None:
    """numpy would add 16-bit floats in float32. Compiled code rounds each partial sum."""
    ufunc = _UFUNCS.get(function.fn)
    return None if dtype.name in ("fp16", "bf16") and ufunc in (np.add, np.multiply) else ufunc


def _tensor(data: Array, dtype: tl.dtype) -> tl.tensor:
    return tensor_class(dtype, data.shape)(Handle(data if data.shape else data.reshape(1), dtype))


def _combine(function: JITFunction, dtypes: Sequence[tl.dtype], operands: Sequence[Array]) -> list[Array]:
    """Apply a combining function lane by lane; `operands` are its left ones, then its right ones."""
    shape = operands[0].shape
    size = operands[0].size
    # A block's size is a power of two.
    padded = [np.resize(data, 1 << (size - 1).bit_length()) for data in operands]
    try:
        results = function(*map(_tensor, padded, [*dtypes, *dtypes]))
    except DivergentBranch:
        lanes = [
            _combine(function, dtypes, [data[lane : lane + 1] for data in padded]) for lane in range(size)
        ]
        return [np.concatenate(column).reshape(shape) for column in zip(*lanes, strict=True)]
    results = [results] if isinstance(results, tl.tensor) else results
    return [result.handle.data[:size].reshape(shape) for result in results]


def reduce(
    input: Blocks, axis: Axis | None, combine_fn: JITFunction, keep_dims: object = False, **_compiler: object
) -> Blocks:
    if isinstance(input, tl.tensor):
        return reduce((input,), axis, combine_fn, keep_dims)[0]
    axis = tl.core._unwrap_if_constexpr(axis)
    dtypes = [tensor.dtype for tensor in input]
    if ufunc := _at_once(combine_fn, dtypes[0]):
        numbers = numbers_of(input[0].handle)
        columns = [rounded_to(dtypes[0], ufunc.reduce(numbers, axis, numbers.dtype, keepdims=True)).data]
    else:
        columns = [tensor.handle.data for tensor in input]
        rank = columns[0].ndim
        columns = [data.reshape(-1) if axis is None else np.moveaxis(data, axis, 0) for data in columns]
        while len(columns[0]) > 1:
            columns = _combine(combine_fn, dtypes, [data[side::2] for side in (0, 1) for data in columns])
        columns = [
            data.reshape((1,) * rank) if axis is None else np.moveaxis(data, 0, axis) for data in columns
        ]
    if not keep_dims:
        columns = [data.squeeze(axis) for data in columns]
    return tuple(map(_tensor, columns, dtypes))


def associative_scan(
    input: Blocks, axis: Axis, combine_fn: JITFunction, reverse: object = False, **_compiler: object
) -> Blocks:
    if isinstance(input, tl.tensor):
        return associative_scan((input,), axis, combine_fn, reverse)[0]
    axis, direction = int(axis), -1 if reverse else 1
    dtypes = [tensor.dtype for tensor in input]
    columns = [np.moveaxis(tensor.handle.data, axis, 0)[::direction] for tensor in input]
    if ufunc := _at_once(combine_fn, dtypes[0]):
        numbers = numbers_of(Handle(columns[0], dtypes[0]))
        columns = [rounded_to(dtypes[0], ufunc.accumulate(numbers, 0, numbers.dtype)).data]
    else:
        for step in range((len(columns[0]) - 1).bit_length()):
            reach = 1 << step
            earlier, later = [data[:-reach] for data in columns], [data[reach:] for data in columns]
            tails = _combine(combine_fn, dtypes, earlier + later)
            columns = [
                np.concatenate([data[:reach], tail]) for data, tail in zip(columns, tails, strict=True)
            ]
    return tuple(map(_tensor, [np.moveaxis(data[::direction], 0, axis) for data in columns], dtypes))
