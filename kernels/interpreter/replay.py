"""Runs Triton's type rules once for each operation and operand types, and from then on only the instructions.

Most of the stock interpreter's time goes into promoting, checking and broadcasting types. What a builtin such
as `a + b` or `tl.load` asks of the builder depends only on its operands' types and constants, so the first
call is recorded, and turned into a straight-line function. The rules stay Triton's own, whatever its version.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic

from vllm_harness.kernels.interpreter.builder import BROADCASTING, BUILDER
from vllm_harness.kernels.interpreter.values import Handle, TypedTensor, class_of

SEMANTIC = TritonSemantic(BUILDER)

_MAX_RECORDINGS = 4096  # for one builtin
_BROADCASTS = ("create_splat", "create_broadcast")
_UNARY_OPERATORS = ("__neg__", "__invert__", "__not__")
_LITERALS = frozenset((int, float, tuple))  # the tuple is an index
_NAMED = (tl.dtype, tl.PropagateNan, enum.Enum)
_READ_THE_GRID = ("create_get_program_id", "create_get_num_programs")


class _Unrecordable(Exception):
    """An operand is neither a tensor nor a constant."""


def _signature(value: Any, handles: list[Handle]) -> object:
    """All that Triton's rules can see of an operand. The handles of its tensors are added to `handles`."""
    kind = type(value)
    if isinstance(value, TypedTensor):
        handles.append(value.handle)
        return kind
    if kind is tl.tensor and isinstance(value.handle, Handle):
        handles.append(value.handle)
        return class_of(value)
    if value is None or kind is int or kind is str:
        return value
    if kind is float or kind is bool:
        return kind, repr(value)
    if kind is slice:
        return kind, value.start, value.stop, value.step
    if kind is tuple or kind is list or kind is tl.tuple:
        return kind, *[_signature(item, handles) for item in value]
    if kind is tl.constexpr:
        return kind, _signature(value.value, handles)
    if isinstance(value, _NAMED):
        return kind, value.name
    raise _Unrecordable


class _Recorder:
    """Stands in for the builder during one call: it passes instructions on, and writes them out as Python."""

    def __init__(self, operands: list[Handle]) -> None:
        self._parameters = [f"operand{index}" for index in range(len(operands))]
        # Holding each handle keeps its id from being reused.
        self._variables = {
            id(handle): (name, handle) for name, handle in zip(self._parameters, operands, strict=True)
        }
        self._constants: dict[str, object] = {}
        self._fixed: dict[int, Handle] = {}  # results that depend on no operand
        self._unbroadcast: dict[int, Handle] = {}
        self._statements: list[tuple[str, str, list[str], bool]] = []
        # One handle passed twice could not be told apart from itself.
        self.aliased = len(self._variables) < len(operands)
        self._complete = True

    def __getattr__(self, name: str) -> object:
        member = getattr(BUILDER, name)
        if not callable(member) or name.endswith("_ty"):
            return member

        def instruction(*operands: object) -> object:
            result = member(*operands)
            self._record(name, member, operands, result)
            return result

        return instruction

    def _record(self, name: str, member: object, operands: tuple[object, ...], result: object) -> None:
        handles = [operand for operand in operands if isinstance(operand, Handle)]
        nested = any(
            isinstance(item, Handle) for each in operands if isinstance(each, list | tuple) for item in each
        )
        if nested or not isinstance(result, Handle | None):
            self._complete = False
            return
        if name in _BROADCASTS:
            self._unbroadcast[id(result)] = handles[0]
        if (
            result is not None
            and name not in _READ_THE_GRID
            and all(id(each) in self._fixed for each in handles)
        ):
            self._fixed[id(result)] = result
            return
        if name in BROADCASTING:
            lean = tuple(self._unbroadcast.get(id(operand), operand) for operand in operands)
            shapes = [operand.data.shape for operand in lean if isinstance(operand, Handle)]
            if np.broadcast_shapes(*shapes) == handles[0].data.shape:
                operands = lean
        variable = f"value{len(self._statements)}"
        arguments = [self._name(operand) for operand in operands]
        self._statements.append((variable, self._name(member), arguments, name in _BROADCASTS))
        if result is not None:
            self._variables[id(result)] = variable, result

    def _name(self, value: object) -> str:
        if isinstance(value, Handle):
            if id(value) in self._variables:
                return self._variables[id(value)][0]
            self._complete &= id(value) in self._fixed
        name = f"constant{len(self._constants)}"
        self._constants[name] = value
        return name

    def replayer(self, result: object) -> Callable[..., object] | None:
        """A function from the operands' handles to the result, unless the call did more than was recorded."""
        if isinstance(result, tl.tensor) and (result.handle is None or isinstance(result.handle, Handle)):
            returned = self._name(result.handle)
            lines, used = [f"return {self._name(class_of(result))}({returned})"], {returned}
        elif result is None:
            lines, used = ["return None"], set()
        else:
            return None
        if not self._complete:
            return None
        for variable, function, arguments, droppable in reversed(self._statements):
            if variable in used or not droppable:
                lines.insert(0, f"{variable} = {function}({', '.join(arguments)})")
                used.update(arguments)
        exec(f"def replay({', '.join(self._parameters)}): {'; '.join(lines)}", self._constants)
        return self._constants["replay"]  # type: ignore[return-value]


def replayed(builtin: Callable[..., tl.tensor]) -> Callable[..., object]:
    """The builtin, callable from kernel code."""
    recordings: dict[object, Callable[..., object] | None] = {}

    def record(
        key: object, handles: list[Handle], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        if key in recordings or (recorder := _Recorder(handles)).aliased:
            return builtin(*args, **kwargs, _semantic=SEMANTIC)
        SEMANTIC.builder = recorder
        try:
            result = builtin(*args, **kwargs, _semantic=SEMANTIC)
        finally:
            SEMANTIC.builder = BUILDER
        if len(recordings) >= _MAX_RECORDINGS:
            recordings.clear()
        recordings[key] = recorder.replayer(result)
        return class_of(result)(result.handle) if recordings[key] and result is not None else result

    def call(*args: object, **kwargs: object) -> object:
        if "_semantic" in kwargs or SEMANTIC.builder is not BUILDER:  # one builtin calls another
            return builtin(*args, **kwargs | {"_semantic": SEMANTIC})
        handles: list[Handle] = []
        try:
            key = (*kwargs, *[_signature(value, handles) for value in (*args, *kwargs.values())])
        except _Unrecordable:
            return builtin(*args, **kwargs, _semantic=SEMANTIC)
        replay = recordings.get(key)
        return replay(*handles) if replay else record(key, handles, args, kwargs)

    def operator(left: tl.tensor, right: object, _semantic: object = None) -> object:
        """`a + b` or `a[:, None]`: the commonest calls, whose keys are quicker to build by hand."""
        if _semantic or SEMANTIC.builder is not BUILDER:
            return builtin(left, right, _semantic=SEMANTIC)
        kind = type(right)
        if isinstance(right, TypedTensor):
            replay = recordings.get((type(left), kind))
            return replay(left.handle, right.handle) if replay else call(left, right)
        if kind in _LITERALS and isinstance(left, TypedTensor):
            key = type(left), kind, right if kind is int else repr(right)
            replay = recordings.get(key)
            return replay(left.handle) if replay else record(key, [left.handle], (left, right), {})
        return call(left, right)

    name = builtin.__name__
    wrapper = operator if name.startswith("__") and name not in _UNARY_OPERATORS else call
    wrapper.__name__ = name
    return wrapper
