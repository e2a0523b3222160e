"""Runs a kernel's programs one after another, in place on its CPU tensors."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType

import numpy as np
import torch
import triton.language as tl
from triton.runtime import jit
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm_harness.kernels.interpreter.builder import BUILDER
from vllm_harness.kernels.interpreter.errors import NotInterpretable
from vllm_harness.kernels.interpreter.memory import ArgumentPointer
from vllm_harness.kernels.interpreter.replay import SEMANTIC
from vllm_harness.kernels.interpreter.syntax import interpretable
from vllm_harness.kernels.interpreter.values import Handle, numpy_dtype, scalar, tensor_class

Grid = Sequence[int] | Callable[[Mapping[str, object]], Sequence[int]]


@dataclass
class _Settings:
    bounds_checks: bool = True
    reverse: bool = False


SETTINGS = _Settings()
_one_launch_at_a_time = threading.RLock()


@contextlib.contextmanager
def reversed_programs() -> Iterator[None]:
    """Run each grid from its last program to its first. A GPU promises no order, so no result may change."""
    SETTINGS.reverse = True
    try:
        yield
    finally:
        SETTINGS.reverse = False


@functools.cache
def parameters(function: FunctionType) -> list[jit.KernelParam]:
    """Triton's own reading of the annotations."""
    declared = inspect.signature(function).parameters.values()
    return [jit.KernelParam(index, parameter, False, False) for index, parameter in enumerate(declared)]


@functools.cache
def _dtype(name: str) -> tl.dtype:
    return tl.str_to_ty(name, None)


def _pointer(tensor: torch.Tensor | jit.TensorWrapper, name: str) -> tl.tensor:
    if tensor.device.type != "cpu":
        raise NotInterpretable(f"the interpreter needs CPU tensors, and `{name}` is on {tensor.device}")
    plain = dtype = _dtype(jit.mangle_type(tensor))
    address = tensor.data_ptr()
    if SETTINGS.bounds_checks:
        storage = (tensor.base if isinstance(tensor, jit.TensorWrapper) else tensor).untyped_storage()
        start = storage.data_ptr()
        aligned = (address - start) % numpy_dtype(plain.element_ty).itemsize == 0
        dtype = ArgumentPointer(plain.element_ty, name, start, storage.nbytes(), aligned=aligned)
    return tensor_class(plain)(Handle(np.array([address], np.uint64), dtype))


def _argument(value: object, name: str, annotation: str = "") -> object:
    """What the compiled kernel would receive: a float has 32 bits, and an annotation decides the type."""
    if isinstance(value, int | float):
        return scalar(value, _dtype(annotation or jit.mangle_type(value)))
    if hasattr(value, "data_ptr"):
        return _pointer(value, name)
    if isinstance(value, tuple):
        items = [_argument(item, f"{name}[{index}]") for index, item in enumerate(value)]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    if isinstance(value, TensorDescriptor):
        return SEMANTIC.make_tensor_descriptor(
            base=_pointer(value.base, name),
            shape=[_argument(size, name) for size in value.shape],
            strides=[*(_argument(stride, name) for stride in value.strides[:-1]), tl.constexpr(1)],
            block_shape=[tl.constexpr(size) for size in value.block_shape],
            padding_option=value.padding,
        )
    return value


def launch(
    kernel: jit.JITFunction, /, *args: object, grid: Grid, warmup: bool = False, **kwargs: object
) -> None:
    if warmup:
        return
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    declared = parameters(kernel.fn)
    # The other keywords, such as num_warps, are for the compiler.
    named = {parameter.name: kwargs[parameter.name] for parameter in declared if parameter.name in kwargs}
    bound = _signature(kernel.fn).bind(*args, **named)
    bound.apply_defaults()
    sizes = [int(size) for size in (grid(bound.arguments) if callable(grid) else grid)]
    sizes += [1] * (3 - len(sizes))
    program = interpretable(kernel.fn)
    with _one_launch_at_a_time, np.errstate(all="ignore"):
        arguments = [
            value if parameter.is_constexpr else _argument(value, parameter.name, parameter.annotation_type)
            for parameter, value in zip(declared, bound.args, strict=True)
        ]
        BUILDER.set_grid_dim(*sizes)
        for index in itertools.product(*(range(size)[:: -1 if SETTINGS.reverse else 1] for size in sizes)):
            BUILDER.set_grid_idx(*index)
            program(*arguments)


_signature = functools.cache(inspect.signature)


def call(kernel: jit.JITFunction, /, *args: object, **kwargs: object) -> object:
    """One kernel function calls another."""
    return interpretable(kernel.fn)(*args, **kwargs)
