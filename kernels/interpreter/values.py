"""What a kernel's variables hold: a Triton tensor, around a handle, around a numpy array."""

from __future__ import annotations

import functools

import numpy as np
import triton.language as tl

from vllm_harness.kernels.interpreter.floats import FORMATS, Array

_STORAGE = {"int1": "bool", "fp16": "float16", "fp32": "float32", "fp64": "float64", "bf16": "uint16"}


class Handle:
    """Stands in for Triton's TensorHandle. A scalar has shape (1,). Arrays are shared, so never changed."""

    __slots__ = ("data", "dtype")

    def __init__(self, data: Array, dtype: tl.dtype) -> None:
        self.data = data
        self.dtype = dtype

    def __bool__(self) -> bool:
        return bool(self.data.all())

    def get_element_ty(self) -> tl.dtype:
        dtype = self.dtype
        while hasattr(dtype, "element_ty"):
            dtype = dtype.element_ty
        return dtype

    def clone(self) -> Handle:
        return Handle(self.data.copy(), self.dtype)


@functools.cache
def _storage_dtype(name: str) -> np.dtype:
    if "pointer" in name:
        return np.dtype(np.uint64)
    return np.dtype("uint8" if name.startswith("fp8") else _STORAGE.get(name, name))


def numpy_dtype(dtype: tl.dtype) -> np.dtype:
    """How the elements of a Triton type are stored."""
    return _storage_dtype(dtype.scalar.name)


def numbers_of(handle: Handle) -> Array:
    """The handle's values, in a dtype that numpy can compute with."""
    emulated = FORMATS.get(handle.dtype.name)
    return emulated.decode(handle.data) if emulated else handle.data


def rounded_to(dtype: tl.dtype, numbers: Array) -> Handle:
    emulated = FORMATS.get(dtype.name)
    return Handle(
        emulated.encode(numbers) if emulated else numbers.astype(numpy_dtype(dtype), copy=False), dtype
    )


class TypedTensor(tl.tensor):  # type: ignore[misc]
    """Each Triton type has a subclass, with its shape and dtype: a class is quick to call and to hash."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle

    def __repr__(self) -> str:
        return repr(numbers_of(self.handle))

    __str__ = __repr__


_classes: dict[tuple[str, tuple[int, ...]], type[TypedTensor]] = {}


def tensor_class(dtype: tl.dtype, shape: tuple[int, ...] = ()) -> type[TypedTensor]:
    key = dtype.name, shape
    if key not in _classes:
        model = tl.tensor(None, tl.block_type(dtype, list(shape)) if shape else dtype)
        shared = {name: value for name, value in vars(model).items() if name != "handle"}
        _classes[key] = type(f"{dtype.name}{list(shape)}", (TypedTensor,), shared)
    return _classes[key]


def class_of(tensor: tl.tensor) -> type[TypedTensor]:
    """The class for a tensor that Triton's own code may have made."""
    if isinstance(tensor, TypedTensor):
        return type(tensor)
    return tensor_class(tensor.dtype, tuple(int(size) for size in tensor.shape))


def scalar(value: float, dtype: tl.dtype) -> TypedTensor:
    if dtype.name in FORMATS:
        return tensor_class(dtype)(rounded_to(dtype, np.array([value], np.float32)))
    return tensor_class(dtype)(Handle(np.array([value]).astype(numpy_dtype(dtype)), dtype))
