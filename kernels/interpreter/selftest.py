"""Proof, in this process, that the interpreter computes what a GPU would."""

from __future__ import annotations

import math
from collections.abc import Callable
from types import ModuleType

import torch
import triton

from vllm_harness.errors import HarnessError
from vllm_harness.kernels.interpreter.errors import OutOfBounds
from vllm_harness.kernels.interpreter.launch import SETTINGS


def _gives(
    kernel: triton.JITFunction, expected: torch.Tensor, *before: object, after: tuple[object, ...] = ()
) -> bool:
    target = torch.zeros_like(expected)
    kernel[(1,)](*before, target, *after)
    return bool(torch.allclose(target.double(), expected.double(), rtol=1e-6, atol=0, equal_nan=True))


def _bfloat16_dot(probes: ModuleType) -> bool:
    matrix = (torch.arange(256.0).reshape(16, 16) % 7 - 3).bfloat16()
    return _gives(probes.square_matrix, matrix.float() @ matrix.float(), matrix)


def _bfloat16_arithmetic(probes: ModuleType) -> bool:
    source = torch.tensor([-2.0, 0.5, 3.0, 0.25], dtype=torch.bfloat16)
    return _gives(probes.arithmetic, torch.tensor([6.5, 1.75, 6.5, 1.75]), source)


def _rounding_casts(probes: ModuleType) -> bool:
    # Among them are ties, and values that round up to the next power of two.
    source = torch.tensor([1.00390625, 1.01171875, 1.0625, 1.1875, 1.125, 1.999, -0.001, math.nan])
    narrow = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)
    return all(_gives(probes.cast, source.to(dtype), source, after=(8,)) for dtype in narrow)


def _float8_limits(probes: ModuleType) -> bool:
    saturated = torch.tensor([57344.0, -57344.0]).to(torch.float8_e5m2)
    stored = torch.tensor([math.nan, 448.0]).to(torch.float8_e4m3fn)
    saturates = _gives(probes.cast, saturated, torch.tensor([1e6, -1e6]), after=(2,))
    return saturates and _gives(probes.cast, stored.float(), stored, after=(2,))


def _connectives(probes: ModuleType) -> bool:
    return _gives(probes.connectives, torch.tensor([2, 5, 5, 6]))


def _scalar_types(probes: ModuleType) -> bool:
    expected = torch.tensor([0.0, 0.0, 2.0**32, 0.0])
    return _gives(probes.scalar_arguments, expected, after=(2.0**-30, 2**16, 2**16))


def _libdevice(probes: ModuleType) -> bool:
    return _gives(probes.log1p, torch.tensor([1e-10]), torch.tensor([1e-10]))


def _bounds_checks(probes: ModuleType) -> bool:
    if not SETTINGS.bounds_checks:
        return True
    try:
        probes.cast[(1,)](torch.zeros(3), torch.zeros(4), 4)
    except OutOfBounds:
        return True
    return False


CHECKS: dict[str, Callable[[ModuleType], bool]] = {
    "bfloat16 dot products": _bfloat16_dot,
    "bfloat16 arithmetic": _bfloat16_arithmetic,
    "rounding in casts": _rounding_casts,
    "float8 overflow and NaN": _float8_limits,
    "`and`, `or` and `min` on blocks": _connectives,
    "the types of scalars": _scalar_types,
    "libdevice": _libdevice,
    "bounds checks": _bounds_checks,
}


def self_test() -> None:
    """Raise HarnessError, naming each fault, unless this process's interpreter is fit to judge kernels."""
    # Imported late, so that `install` has run by the time its kernels are decorated.
    from vllm_harness.kernels.interpreter import probes

    faults = []
    for subject, check in CHECKS.items():
        try:
            if not check(probes):
                faults.append(subject)
        except Exception as error:
            faults.append(f"{subject} ({type(error).__name__}: {error})")
    if faults:
        raise HarnessError(
            f"the interpreter of Triton {triton.__version__} cannot judge kernels; it gets these wrong: "
            + "; ".join(faults)
        )
