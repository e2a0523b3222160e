"""Finds an operator's reference, and never lets one answer a call that it does not understand."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from vllm_harness.inside.gpu.device import DEVICE
from vllm_harness.inside.gpu.own_work import OwnWork

F = TypeVar("F", bound=Callable[..., None])

_REFERENCES: dict[str, tuple[Callable[..., None], frozenset[str], frozenset[str]]] = {}


class NoReference(Exception):
    """For this use of an operator."""


def reference(*names: str, ignores: str = "") -> Callable[[F], F]:
    """It gets the arguments that it names, and as `returned` the operator's result, which it fills.

    `ignores` lists those that change only speed. Any other that is given leaves the call uncomputed.
    """

    def register(function: F) -> F:
        taken = frozenset(inspect.signature(function).parameters)
        _REFERENCES.update(dict.fromkeys(names, (function, taken, frozenset(ignores.split()))))
        return function

    return register


def exists(name: str) -> bool:
    return name in _REFERENCES


def compute(name: str, arguments: dict[str, Any], result: Any) -> None:
    if name not in _REFERENCES:
        DEVICE.not_computed.add(name)
        return
    function, taken, ignored = _REFERENCES[name]
    try:
        for key in sorted(arguments.keys() - taken - ignored):
            if arguments[key] is not None and arguments[key] is not False:
                raise NoReference(key)
        given = {key: item for key, item in (arguments | {"returned": result}).items() if key in taken}
        with OwnWork(f"computing {name}"):
            function(**given)
    except NoReference as use:
        DEVICE.not_computed.add(f"{name} with {use}")
