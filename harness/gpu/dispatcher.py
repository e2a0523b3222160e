"""Puts Python functions in the place of kernels in torch's dispatcher."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from vllm_harness.gpu import memory


def kernel_of(operator: str, key: str) -> Callable[..., Any]:
    """Return the kernel that an operator has now. Its first argument is a set of dispatch keys."""
    kernel = torch._C._dispatch_get_computed_kernel_for_dispatch_key(
        operator, getattr(torch._C.DispatchKey, key)
    )
    return kernel.call_boxed  # type: ignore[no-any-return]


def has_kernel(operator: str, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(operator, key) for key in keys)


def override(operator: str, key: str, kernel: Callable[..., Any]) -> None:
    """Register `kernel`, for every thread and for good. Its first argument is a set of dispatch keys."""
    with warnings.catch_warnings(action="ignore"):
        _library(operator.partition("::")[0]).impl(operator, key, kernel, True)


@functools.cache
def _library(namespace: str) -> Any:
    memory.keep_for_ever(library := torch._C._dispatch_library("IMPL", namespace, "", "", 0))
    return library


def hide_from_dynamo(*functions: Any) -> None:
    """Dynamo would take a function that C++ calls for a part of the model, and try to trace it."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)
