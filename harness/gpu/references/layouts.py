"""The memory layouts that kernels assume.

A launch hands its kernel addresses and only some strides. The kernel takes the other axes to be dense, and
often nothing checks that. A reference has to see each tensor as its kernel does, or it would compute the
right answer where a GPU does not.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

# The strides with which a kernel reads a tensor. The mapping has all the arguments of the call.
Strides = Callable[[Tensor, Mapping[str, Any]], Sequence[int]]


class Layout:
    """The strides that a kernel uses for each of its tensors.

    `read_in` is the release of vLLM from whose source they were read. On a later one the kernel may have been
    mended, so a tensor that it would misread is `unsupported` there, and no defect. A tensor that is not
    named here must be contiguous, or the call is `unsupported`. `follows` names those that any stride fits,
    or whose strides the host code checks.
    """

    def __init__(self, read_in: str = "", /, follows: str = "", **strides: Strides) -> None:
        self.read_in = read_in
        self.strides = dict.fromkeys(follows.split(), ANY) | strides
        assert read_in or not strides, "an assumption needs the release that it was read from"


def leading(count: int) -> Strides:
    """The kernel gets the strides of the first `count` axes, or for a negative count of all but so many."""

    def strides(tensor: Tensor, _call: Mapping[str, Any]) -> list[int]:
        given = tensor.stride()[:count]
        return [*given, *_dense(tensor.shape[len(given) :], 1)]

    return strides


def like(other: str, count: int) -> Strides:
    """The kernel uses another argument's strides for the first `count` axes."""
    return lambda tensor, call: [*call[other].stride()[:count], *_dense(tensor.shape[count:], 1)]


def rows_like(other: str) -> Strides:
    """The kernel takes the last axis as dense, and all the others as one, with `other`'s row stride."""
    return lambda tensor, call: _rows(tensor, call[other])


def _rows(tensor: Tensor, model: Tensor) -> list[int]:
    return [*_dense(tensor.shape[:-1], model.stride(-2) if model.dim() > 1 else 0), 1]


def _dense(shape: Sequence[int], innermost: int) -> list[int]:
    strides = []
    for size in reversed(shape):
        strides.append(innermost)
        innermost *= size
    return strides[::-1]


ANY: Strides = lambda tensor, _call: tensor.stride()  # noqa: E731
ROWS: Strides = lambda tensor, _call: _rows(tensor, tensor)  # noqa: E731  # one stride, between rows
DENSE, ALL_BUT_LAST = leading(0), leading(-1)
