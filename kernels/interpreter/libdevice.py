"""numpy's versions of the CUDA maths library's functions, which the stock interpreter lacks."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import triton.language as tl

from vllm_harness.kernels.interpreter.errors import NotInterpretable
from vllm_harness.kernels.interpreter.floats import Array
from vllm_harness.kernels.interpreter.replay import SEMANTIC
from vllm_harness.kernels.interpreter.values import numbers_of, rounded_to, tensor_class

_SAME_NAME = (
    "abs ceil copysign cos cosh exp exp2 expm1 floor fmod hypot isinf isnan log log10 log1p log2 rint "
    "signbit sin sinh sqrt tan tanh trunc"
)
_FUNCTIONS: dict[str, Callable[..., Array]] = {name: getattr(np, name) for name in _SAME_NAME.split()} | {
    "acos": np.arccos,
    "asin": np.arcsin,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "div_rn": np.divide,
    "erf": np.vectorize(math.erf),
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "fast_log2f": np.log2,
    "fast_logf": np.log,
    "finitef": np.isfinite,
    "nearbyint": np.rint,
    "popc": np.vectorize(lambda bits: int(bits).bit_count()),
    "pow": np.power,
    "rcp_rn": np.reciprocal,
    "round": lambda x: np.trunc(x.astype(np.float64) + np.copysign(0.5, x)),  # halves go away from zero
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def stand_in(name: str) -> Callable[..., tl.tensor]:
    def function(*operands: object, **_compiler: object) -> tl.tensor:
        if name not in _FUNCTIONS:
            raise NotInterpretable(f"the interpreter has no libdevice.{name}")
        tensors = [SEMANTIC.to_tensor(operand) for operand in operands]
        numbers = [numbers_of(tensor.handle) for tensor in tensors]
        if name == "popc":
            result, dtype = _FUNCTIONS[name](numbers[0].view(f"u{numbers[0].itemsize}")), tl.int32
        else:
            result = _FUNCTIONS[name](*numbers)
            dtype = tl.int1 if result.dtype == bool else tensors[0].dtype
        shape = result.shape if any(tensor.type.is_block() for tensor in tensors) else ()
        return tensor_class(dtype, shape)(rounded_to(dtype, result))

    return function
