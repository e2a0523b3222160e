"""Declares references, and never lets one answer a call that it does not understand."""

from __future__ import annotations

import contextvars
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.log import KernelFault
from vllm_harness.gpu.own_work import OwnWork
from vllm_harness.gpu.references.layouts import ANY, Layout
from vllm_harness.gpu.references.samples import Call

F = TypeVar("F", bound=Callable[..., None])
Tensors = list[Tensor]


class NoReference(Exception):
    """The reference does not cover this use of its operator. The text says what it was used with."""


@dataclass(frozen=True)
class Reference:
    function: Callable[..., None]
    layout: Layout
    sample: Callable[[], Call]
    taken: frozenset[str]
    ignored: frozenset[str]
    compared: Callable[[Tensors], Tensors]


REFERENCES: dict[str, Reference] = {}
_running: contextvars.ContextVar[str] = contextvars.ContextVar("running")


def reference(
    name: str,
    layout: Layout,
    sample: Callable[[], Call],
    *,
    ignores: str = "",
    compared: Callable[[Tensors], Tensors] = list,
) -> Callable[[F], F]:
    """Declare a function as the reference of an operator, such as "_C::rms_norm".

    It gets those of the operator's arguments that it names, as host tensors, and as `returned` the operator's
    result, which it fills. `ignores` lists the arguments that change only speed. If any other is given, the
    call is `unsupported`.

    `sample` makes one call, on which `nox -s gpu` compares the reference with the real kernel. `compared`
    picks what must agree, from the call's results and then its tensor arguments.
    """

    def register(function: F) -> F:
        taken = frozenset(inspect.signature(function).parameters)
        REFERENCES[name] = Reference(function, layout, sample, taken, frozenset(ignores.split()), compared)
        return function

    return register


def first(count: int) -> Callable[[Tensors], Tensors]:
    return lambda tensors: tensors[:count]


def exists(name: str) -> bool:
    return name in REFERENCES


def compute(name: str, arguments: dict[str, Any], result: Any) -> None:
    if name not in REFERENCES:
        DEVICE.leave_uncomputed(name)
        return
    declared, usual_dtype = REFERENCES[name], torch.get_default_dtype()
    _running.set(name)
    try:
        torch.set_default_dtype(torch.float32)
        with OwnWork(f"computing {name}"):
            declared.function(**_arguments_for(declared, arguments, result))
    except NoReference as use:
        DEVICE.leave_uncomputed(f"{name} with {use}")
    except (RuntimeError, LookupError, TypeError, ValueError) as error:
        DEVICE.leave_uncomputed(
            f"{name} with inputs on which ours fails ({str(error).partition(chr(10))[0]:.120})"
        )
    finally:
        torch.set_default_dtype(usual_dtype)


def _arguments_for(declared: Reference, arguments: dict[str, Any], result: Any) -> dict[str, Any]:
    given = {"returned": result} if "returned" in declared.taken else {}
    for key, item in arguments.items():
        is_tensor = isinstance(item, Tensor)
        if key in declared.taken:
            given[key] = _as_the_kernel_sees(key, arguments, declared.layout) if is_tensor else item
        elif key not in declared.ignored and (
            item.numel() if is_tensor else item is not None and item is not False
        ):
            raise NoReference(key)
    return given


def _as_the_kernel_sees(key: str, arguments: dict[str, Any], layout: Layout) -> Tensor:
    tensor = arguments[key]
    if (rule := layout.strides.get(key)) is None and not tensor.is_contiguous():
        raise NoReference(f"a strided {key}")
    if rule is None or rule is ANY or not tensor.numel():
        return tensor
    strides = rule(tensor, arguments)
    if all(
        size == 1 or own == used
        for size, own, used in zip(tensor.shape, tensor.stride(), strides, strict=True)
    ):
        return tensor
    as_read_in(layout.read_in, f"strides of {key} that its kernel ignores")
    return tensor.as_strided(tensor.shape, strides)


def as_read_in(release: str, use: str) -> None:
    """Call this before imitating a defect of a kernel, which a later release may have mended."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version.partition("+")[0])[:3]]

    # A checkout with no tags calls itself 0.1.dev1.
    if not re.match(r"\d+\.\d+\.\d", DEVICE.release) or numbers(DEVICE.release) > numbers(release):
        raise NoReference(f"{use} in {release}, the last release that was read")


def within(indices: Tensor, size: int, argument: str, access: str) -> Tensor:
    """Return indices into `argument`, which has `size` entries. One that is outside is logged as a fault."""
    indices = indices.long()
    low, high = map(int, indices.aminmax()) if indices.numel() else (0, -1)
    if low >= 0 and high < size:
        return indices
    DEVICE.log.add_fault(
        KernelFault(
            kind="stray",
            where=f"CUDA:{_running.get().replace('::', '.').replace(':', '.')}",
            line=0,
            access=access,
            argument=f"`{argument}`",
            detail=f"at entry {low if low < 0 else high:,} of {size:,}",
        )
    )
    return indices.clamp(0, size - 1)
