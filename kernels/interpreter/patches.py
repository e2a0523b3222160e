"""Puts the interpreter's parts in place of Triton's, once for the whole process."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
from collections.abc import Callable
from types import ModuleType

import triton
import triton.language as tl
from triton.runtime import interpreter as stock

from vllm_harness.errors import HarnessError
from vllm_harness.kernels.interpreter import launch, libdevice, reductions, syntax
from vllm_harness.kernels.interpreter.replay import replayed
from vllm_harness.kernels.interpreter.values import Handle, numpy_dtype

_CONSTEXPR_OPERATORS = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"


def install(*, bounds_checks: bool = True) -> None:
    """Interpret every Triton kernel from now on. A second call only changes `bounds_checks`."""
    launch.SETTINGS.bounds_checks = bounds_checks
    if installed():
        return
    os.environ["TRITON_INTERPRET"] = "1"
    _use_light_handles()
    _supply_libdevice()
    _replace_compiler_constructs()
    _bind_builtins_once()
    _let_tensors_win_over_constants()
    _skip_autotuning()
    _launch_on_the_cpu()


def installed() -> bool:
    return stock.InterpretedFunction.run is launch.launch


def _replace(owner: type | ModuleType, name: str, replacement: object) -> None:
    if not hasattr(owner, name):
        raise HarnessError(
            f"Triton {triton.__version__} has no {owner.__name__}.{name}, "
            "so its interpreter cannot be mended; Triton 3.6 to 3.8 are supported"
        )
    setattr(owner, name, replacement)


def _builtins_of(owner: object) -> list[tuple[str, Callable[..., object]]]:
    return inspect.getmembers(owner, tl.core.is_builtin)


def _use_light_handles() -> None:
    """The instructions that the builder inherits then make our handles, without rebuilding a dtype table."""
    _replace(stock, "TensorHandle", Handle)
    _replace(stock, "_get_np_dtype", numpy_dtype)


def _supply_libdevice() -> None:
    """Stands in for CUDA's maths library, and for the instructions that overlap one launch with the next."""
    for module_name in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        module = importlib.import_module(module_name)
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module_name:
                _replace(module, name, libdevice.stand_in(name))
    for name in ("gdc_wait", "gdc_launch_dependents"):
        _replace(tl.extra.cuda, name, lambda: None)


def _replace_compiler_constructs() -> None:
    """Stands in for the parts of the language that the code generator, not the builder, gives meaning to."""

    def static_assert(cond: object, msg: str = "", **_compiler: object) -> None:
        if not cond:
            raise AssertionError(msg)

    def hint(input: tl.tensor, values: object, **_compiler: object) -> tl.tensor:
        return input

    constructs: dict[str, Callable[..., object]] = {
        "range": syntax.dynamic_range,
        "static_range": syntax.static_range,
        "static_assert": static_assert,
        "static_print": print,
        "reduce": reductions.reduce,
        "associative_scan": reductions.associative_scan,
        "multiple_of": hint,
        "max_contiguous": hint,
        "max_constancy": hint,
    }
    for name, construct in constructs.items():
        _replace(tl, name, construct)
        _replace(tl.core, name, construct)
    _replace(tl.tensor, "reduce", reductions.reduce)
    _replace(tl.tensor, "associative_scan", reductions.associative_scan)
    _replace(tl.tensor, "T", property(lambda tensor: tl.trans(tensor)))
    # The builder works with the language's own types, which keep their signedness.
    _replace(tl.dtype, "to_ir", lambda dtype, _builder: dtype)


def _bind_builtins_once() -> None:
    """The stock interpreter does this anew on every launch, and on every call of a kernel function."""
    bind = functools.cache(replayed)
    for owner in (tl, tl.core, tl.math, tl.tensor, tl.core.tensor_descriptor_base):
        for name, builtin in _builtins_of(owner):
            _replace(owner, name, bind(builtin))
    # If Triton was imported before TRITON_INTERPRET was set, methods such as `x.sum()` are not functions.
    for name, method in inspect.getmembers(tl.tensor, lambda member: isinstance(member, triton.JITFunction)):
        _replace(tl.tensor, name, functools.partialmethod(_call_as_method, method))


def _call_as_method(
    tensor: tl.tensor, method: triton.JITFunction, /, *args: object, **kwargs: object
) -> object:
    return method(tensor, *args, **kwargs)


def _let_tensors_win_over_constants() -> None:
    """`CONSTANT * tensor` is a tensor to the compiler; left to Python it is a constant that holds one."""

    def deferring(operator: Callable[..., object]) -> Callable[..., object]:
        return lambda left, right: NotImplemented if isinstance(right, tl.tensor) else operator(left, right)

    for name in _CONSTEXPR_OPERATORS.split():
        _replace(tl.constexpr, f"__{name}__", deferring(getattr(tl.constexpr, f"__{name}__")))


def _skip_autotuning() -> None:
    """Stands in for timing on a GPU: all configurations tie, so the first one is used."""
    _replace(triton.runtime.Autotuner, "_bench", lambda *_args, **_kwargs: [0.0, 0.0, 0.0])


def _launch_on_the_cpu() -> None:
    """Functions decorated before TRITON_INTERPRET was set, Triton's own among them, are interpreted too."""
    for kind in (triton.JITFunction, stock.InterpretedFunction):
        _replace(kind, "__call__", launch.call)
        _replace(kind, "run", launch.launch)
    # vLLM's launchers read these from a compiled function.
    stock.InterpretedFunction.params = property(lambda kernel: launch.parameters(kernel.fn))
    stock.InterpretedFunction.constexprs = property(
        lambda kernel: [parameter.num for parameter in kernel.params if parameter.is_constexpr]
    )
