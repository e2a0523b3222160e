"""Loads and stores, checked against the storage of the argument that each pointer came from."""

from __future__ import annotations

import functools
import sys
from types import CodeType, FrameType

import numpy as np
import triton.language as tl
from triton._C.libtriton import interpreter as native

from vllm_harness.kernels.interpreter.errors import OutOfBounds
from vllm_harness.kernels.interpreter.floats import Array
from vllm_harness.kernels.interpreter.values import Handle, numpy_dtype

# The code of every interpreted function, by which an error finds the kernel's frame.
KERNEL_CODE: set[CodeType] = set()


class ArgumentPointer(tl.pointer_type):  # type: ignore[misc]
    """The dtype of a pointer's handle. Arithmetic and reshaping pass a dtype on, and with it the bounds."""

    def __init__(self, element_ty: tl.dtype, argument: str, start: int, size: int, *, aligned: bool) -> None:
        super().__init__(element_ty)
        self.argument = argument
        self.start = start
        self.size = size
        self.aligned = aligned  # every address is a whole number of elements from the start
        self.width = numpy_dtype(element_ty).itemsize

    def reinterpreted(self, element_ty: tl.dtype) -> ArgumentPointer:
        aligned = self.aligned and self.width % numpy_dtype(element_ty).itemsize == 0
        return ArgumentPointer(element_ty, self.argument, self.start, self.size, aligned=aligned)

    @property
    def __array_interface__(self) -> dict[str, object]:
        shape, typestr = (self.size // self.width,), numpy_dtype(self.element_ty).str
        return {"version": 3, "data": (self.start, False), "shape": shape, "typestr": typestr}

    @functools.cached_property
    def elements(self) -> Array:
        return np.asarray(self) if self.size else np.empty(0)

    def offsets(self, access: str, addresses: Array, mask: Array | None) -> Array:
        """Byte offsets into the storage, 0 where masked. Being unsigned, one before the start is huge."""
        offsets: Array = addresses - np.uint64(self.start)
        if mask is not None:
            offsets = offsets * mask
        worst = int(offsets.item() if offsets.size == 1 else np.maximum.reduce(offsets, axis=None))
        if worst + self.width > self.size and (mask is None or mask.any()):
            index = (worst - (worst >> 63 << 64)) // self.width
            frame = _kernel_frame()
            detail = f"at element {index:,} of {self.size // self.width:,}"
            code = frame.f_code
            raise OutOfBounds(access, self.argument, detail, code.co_filename, code.co_name, frame.f_lineno)
        return offsets

    def indices(self, access: str, addresses: Array, mask: Array | None) -> Array:
        return (self.offsets(access, addresses, mask) >> np.uint64(self.width.bit_length() - 1)).view(
            np.int64
        )


def _kernel_frame() -> FrameType:
    """The innermost frame of kernel code."""
    frame = sys._getframe()
    while frame.f_code not in KERNEL_CODE and frame.f_back is not None:
        frame = frame.f_back
    return frame


def check(access: str, pointers: Handle, mask: Array | None) -> None:
    """A pointer that was made from an integer has no argument, and goes unchecked."""
    if isinstance(pointers.dtype, ArgumentPointer):
        pointers.dtype.offsets(access, pointers.data, mask)


@functools.cache
def _all_ones(stored: np.dtype) -> Array:
    return np.full(stored.itemsize, 1 if stored.kind == "b" else 255, np.uint8).view(stored).reshape(())


def load(pointers: Handle, mask: Array | None, other: Array | None) -> Handle:
    """A masked lane gives `other`. Without one it is undefined, and so all ones: a NaN, or -1."""
    source = pointers.dtype
    if mask is None and pointers.data.size == 1 and isinstance(source, ArgumentPointer) and source.aligned:
        index = (pointers.data.item() - source.start) // source.width
        if 0 <= index < len(source.elements):
            return Handle(
                source.elements[index : index + 1].reshape(pointers.data.shape).copy(), source.element_ty
            )
    stored = numpy_dtype(source.element_ty)
    fill = _all_ones(stored) if other is None else other
    if isinstance(source, ArgumentPointer) and source.aligned and source.size:
        data = source.elements.take(source.indices("load", pointers.data, mask))
        return Handle(data if mask is None else np.where(mask, data, fill), source.element_ty)
    check("load", pointers, mask)
    addresses, mask, fill = np.broadcast_arrays(pointers.data, True if mask is None else mask, fill)
    return Handle(native.load(addresses, mask, fill, stored), source.element_ty)


def store(pointers: Handle, values: Array, mask: Array | None) -> None:
    target = pointers.dtype
    if isinstance(target, ArgumentPointer) and target.aligned and target.size:
        indices = target.indices("store", pointers.data, mask)
        if mask is None:
            target.elements[indices] = values
        else:
            target.elements[indices[mask]] = values[mask]
    else:
        check("store", pointers, mask)
        native.store(pointers.data, values, np.ones(values.shape, bool) if mask is None else mask)
