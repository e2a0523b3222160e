"""The instructions of the interpreter: Triton's own, but for those that are wrong or slow."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter as stock

from vllm_harness.kernels.interpreter import memory
from vllm_harness.kernels.interpreter.errors import NotInterpretable
from vllm_harness.kernels.interpreter.floats import FORMATS, Array, saturate_to_int, truncate
from vllm_harness.kernels.interpreter.values import Handle, numbers_of, numpy_dtype, rounded_to

_ARITHMETIC: dict[Callable[..., Array], tuple[str, ...]] = {
    np.add: ("add", "fadd"),
    np.subtract: ("sub", "fsub"),
    np.multiply: ("mul", "fmul"),
    np.divide: ("fdiv", "precise_divf"),
    np.fmod: ("frem", "srem", "urem"),
    np.bitwise_and: ("and",),
    np.bitwise_or: ("or",),
    np.bitwise_xor: ("xor",),
    np.left_shift: ("shl",),
    np.right_shift: ("lshr",),
    np.minimum: ("minsi", "minui", "minimumf"),
    np.maximum: ("maxsi", "maxui", "maximumf"),
    np.fmin: ("minnumf",),  # Triton 3.6 lets a NaN win these two, which a GPU does not
    np.fmax: ("maxnumf",),
}
_COMPARISONS: dict[Callable[..., Array], tuple[str, ...]] = {
    np.less: ("icmpSLT", "icmpULT", "fcmpOLT"),
    np.less_equal: ("icmpSLE", "icmpULE", "fcmpOLE"),
    np.greater: ("icmpSGT", "icmpUGT", "fcmpOGT"),
    np.greater_equal: ("icmpSGE", "icmpUGE", "fcmpOGE"),
    np.equal: ("icmpEQ", "fcmpOEQ"),
    np.not_equal: ("icmpNE", "fcmpUNE"),
}

# Instructions whose operands need not be broadcast beforehand, since numpy does that as it goes.
BROADCASTING = frozenset(
    f"create_{name}"
    for names in (
        *_ARITHMETIC.values(),
        *_COMPARISONS.values(),
        ("sdiv", "udiv", "select", "addptr", "masked_load"),
    )
    for name in names
)


@functools.cache
def _width(element: str) -> Array:
    """As an array, which numpy need not convert each time."""
    return np.array(numpy_dtype(tl.dtype(element)).itemsize if "pointer" not in element else 8, np.uint64)


class Builder(stock.InterpreterBuilder):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        # Overflow checks end in an assertion that is compiled out, on a GPU as here.
        self.options = stock.InterpreterOptions(sanitize_overflow=False)

    def get_bf16(self, value: float) -> Handle:
        return rounded_to(tl.bfloat16, np.array([value], np.float32))

    def get_all_ones_value(self, dtype: tl.dtype) -> Handle:
        return Handle(~np.zeros(1, numpy_dtype(dtype)), dtype.scalar)

    def cast_impl(self, source: Handle, dtype: tl.dtype) -> Handle:
        numbers, dtype = numbers_of(source), dtype.scalar
        if numbers.dtype.kind == "f" and dtype.is_int():
            return Handle(saturate_to_int(numbers, numpy_dtype(dtype)), dtype)
        return rounded_to(dtype, numbers)

    def create_fp_to_fp(self, source: Handle, dtype: tl.dtype, rounding: ir.ROUNDING_MODE | None) -> Handle:
        numbers, dtype = numbers_of(source), dtype.scalar
        if "fp8e4b15" in (source.dtype.name, dtype.name):
            raise NotInterpretable("the interpreter has no float8e4b15")
        if rounding != ir.ROUNDING_MODE.RTZ:
            return rounded_to(dtype, numbers)
        if emulated := FORMATS.get(dtype.name):
            return Handle(emulated.encode(numbers, toward_zero=True), dtype)
        return Handle(truncate(numbers, numpy_dtype(dtype)), dtype)

    def create_bitcast(self, source: Handle, dtype: tl.dtype) -> Handle:
        dtype = dtype.scalar
        if isinstance(source.dtype, memory.ArgumentPointer) and dtype.is_ptr():
            dtype = source.dtype.reinterpreted(dtype.element_ty)
        return Handle(source.data.view(numpy_dtype(dtype)), dtype)

    def binary_op(self, left: Handle, right: Handle, operation: Callable[..., Array]) -> Handle:
        return rounded_to(left.dtype, operation(numbers_of(left), numbers_of(right)))

    def unary_op(self, operand: Handle, operation: Callable[..., Array]) -> Handle:
        return rounded_to(operand.dtype, operation(numbers_of(operand)))

    def create_ashr(self, left: Handle, right: Handle) -> Handle:
        signed = f"i{left.data.itemsize}"
        return Handle((left.data.view(signed) >> right.data.view(signed)).view(left.data.dtype), left.dtype)

    def create_sdiv(self, left: Handle, right: Handle) -> Handle:
        return Handle((left.data - np.fmod(left.data, right.data)) // right.data, left.dtype)

    def create_fma(self, x: Handle, y: Handle, z: Handle) -> Handle:
        return rounded_to(z.dtype, numbers_of(x).astype(np.float64) * numbers_of(y) + numbers_of(z))

    def create_clampf(
        self, operand: Handle, low: Handle, high: Handle, propagate_nan: ir.PROPAGATE_NAN
    ) -> Handle:
        lower, upper = (
            (np.fmax, np.fmin) if propagate_nan == ir.PROPAGATE_NAN.NONE else (np.maximum, np.minimum)
        )
        return self.binary_op(self.binary_op(operand, low, lower), high, upper)

    def create_select(self, condition: Handle, chosen: Handle, otherwise: Handle) -> Handle:
        dtype = chosen.dtype
        if dtype is not otherwise.dtype and dtype.is_ptr():
            # Lanes may point into either argument, so neither one's bounds hold.
            dtype = tl.pointer_type(dtype.element_ty)
        return Handle(np.where(condition.data, chosen.data, otherwise.data), dtype)

    def create_dot(self, left: Handle, right: Handle, accumulator: Handle, *_precision: object) -> Handle:
        total = numbers_of(accumulator)
        wide = np.float32 if total.dtype == np.float16 else total.dtype
        product = numbers_of(left).astype(wide, copy=False) @ numbers_of(right).astype(wide, copy=False)
        return rounded_to(accumulator.dtype, product + total)

    def create_expand_dims(self, operand: Handle, axis: int) -> Handle:
        return Handle(operand.data[(slice(None),) * axis + (None,)], operand.dtype)

    def create_splat(self, block: tl.block_type, operand: Handle) -> Handle:
        return Handle(operand.data.repeat(block.numel).reshape(block.shape), operand.dtype)

    def create_addptr(self, pointers: Handle, offsets: Handle) -> Handle:
        steps = offsets.data.astype(np.uint64)
        steps *= _width(pointers.dtype.element_ty.name)
        return Handle(pointers.data + steps, pointers.dtype)

    def create_load(self, pointers: Handle, *_hints: object) -> Handle:
        return memory.load(pointers, None, None)

    def create_masked_load(
        self, pointers: Handle, mask: Handle, other: Handle | None, *_hints: object, **_named_hints: object
    ) -> Handle:
        return memory.load(pointers, mask.data, None if other is None else other.data)

    def create_store(self, pointers: Handle, values: Handle, *_hints: object) -> None:
        memory.store(pointers, values.data, None)

    def create_masked_store(self, pointers: Handle, values: Handle, mask: Handle, *_hints: object) -> None:
        memory.store(pointers, values.data, mask.data)

    def create_atomic_cas(self, pointers: Handle, *operands: object) -> object:
        memory.check("atomic", pointers, None)
        return super().create_atomic_cas(pointers, *operands)

    def create_atomic_rmw(
        self, kind: ir.ATOMIC_OP, pointers: Handle, values: Handle, mask: Handle, *order: object
    ) -> object:
        if values.dtype.name in FORMATS:
            raise NotInterpretable(f"the interpreter has no atomics on {values.dtype.name}")
        memory.check("atomic", pointers, mask.data)
        return super().create_atomic_rmw(kind, pointers, values, mask, *order)

    def create_inline_asm(self, *_operands: object) -> None:
        raise NotInterpretable("the interpreter cannot run inline assembly")

    def create_extern_elementwise(self, _library: str, _path: str, symbol: str, *_operands: object) -> None:
        raise NotInterpretable(f"the interpreter has no {symbol}")


def _arithmetic(operation: Callable[..., Array]) -> Callable[[Builder, Handle, Handle], Handle]:
    def instruction(builder: Builder, left: Handle, right: Handle) -> Handle:
        if left.dtype.name in FORMATS:
            return builder.binary_op(left, right, operation)
        return Handle(operation(left.data, right.data), left.dtype)

    return instruction


def _comparison(operation: Callable[..., Array]) -> Callable[[Builder, Handle, Handle], Handle]:
    def instruction(_builder: Builder, left: Handle, right: Handle) -> Handle:
        return Handle(operation(numbers_of(left), numbers_of(right)), tl.int1)

    return instruction


for _make, _table in ((_arithmetic, _ARITHMETIC), (_comparison, _COMPARISONS)):
    for _operation, _names in _table.items():
        for _name in _names:
            setattr(Builder, f"create_{_name}", _make(_operation))

BUILDER = Builder()
