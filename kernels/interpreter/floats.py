"""The float formats that numpy lacks, held as their bits, with a GPU's rounding."""

from __future__ import annotations

from typing import Any, Literal, Protocol

import numpy as np

Array = np.ndarray[Any, Any]


class Format(Protocol):
    def decode(self, bits: Array) -> Array:
        """The exact values, as float32."""

    def encode(self, values: Array, *, toward_zero: bool = False) -> Array:
        """The bits of the nearest values, ties to even."""


class Bfloat16:
    def decode(self, bits: Array) -> Array:
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)

    def encode(self, values: Array, *, toward_zero: bool = False) -> Array:
        bits = values.astype(np.float32, copy=False).view(np.uint32)
        if not toward_zero:
            bits = bits + (0x7FFF + ((bits >> 16) & 1))
        rounded: Array = (bits >> 16).astype(np.uint16)
        rounded[values != values] = 0x7FFF
        return rounded


class Float8:
    """Overflow saturates, as the `cvt.satfinite` instruction that Triton emits does."""

    def __init__(self, mantissa_bits: int, bias: int, specials: Literal["ieee", "nan", "nan-for-minus-zero"]):
        exponent, mantissa = np.divmod(np.arange(128), 1 << mantissa_bits)
        significand = mantissa / (1 << mantissa_bits) + (exponent > 0)
        magnitudes = significand * 2.0 ** (np.maximum(exponent, 1) - bias)
        if specials == "ieee":
            magnitudes[exponent == exponent[-1]] = [np.inf] + [np.nan] * ((1 << mantissa_bits) - 1)
        elif specials == "nan":
            magnitudes[-1] = np.nan
        self._nan = 0x80 if specials == "nan-for-minus-zero" else 0x7F
        self._values = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
        self._values[self._nan] = np.nan
        self._finite = magnitudes[np.isfinite(magnitudes)]
        # A tie goes to the even code, so the boundary above each odd code is moved down by a hair.
        self._boundaries = (self._finite[:-1] + self._finite[1:]) / 2
        self._boundaries[1::2] = np.nextafter(self._boundaries[1::2], 0)

    def decode(self, bits: Array) -> Array:
        return self._values.take(bits)

    def encode(self, values: Array, *, toward_zero: bool = False) -> Array:
        magnitudes = np.abs(values.astype(np.float64))
        if toward_zero:
            codes = np.searchsorted(self._finite, magnitudes, side="right") - 1
        else:
            codes = np.searchsorted(self._boundaries, magnitudes)
        negative = np.signbit(values) & (codes > 0) if self._nan == 0x80 else np.signbit(values)
        return np.where(values != values, self._nan, codes | negative << 7).astype(np.uint8)


# By Triton's name for the type.
FORMATS: dict[str, Format] = {
    "bf16": Bfloat16(),
    "fp8e4nv": Float8(3, 7, "nan"),
    "fp8e5": Float8(2, 15, "ieee"),
    "fp8e4b8": Float8(3, 8, "nan-for-minus-zero"),
    "fp8e5b16": Float8(2, 16, "nan-for-minus-zero"),
}


def truncate(values: Array, dtype: np.dtype) -> Array:
    """Round toward zero, to one of numpy's own float types."""
    nearest = values.astype(dtype)
    return np.where(np.abs(nearest) > np.abs(values), np.nextafter(nearest, dtype.type(0)), nearest)


def saturate_to_int(values: Array, dtype: np.dtype) -> Array:
    """A GPU clamps a float that does not fit the integer type, and turns NaN into 0."""
    limits, wide = np.iinfo(dtype), values.astype(np.float64)
    too_high = wide >= limits.max
    result = np.where(too_high | (wide != wide), 0, np.maximum(wide, limits.min)).astype(dtype)
    result[too_high] = limits.max
    return result
