"""Attaches references to the Python functions whose kernels a library would build with nvcc."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.patching import after_import
from vllm_harness.gpu.references.registry import REFERENCES, compute
from vllm_harness.gpu.tensors import host_generator, on_host, plain_torch

_OF_THE_OBJECT = "own_"  # a method's reference gets `self._name` as `own_name`


def hook_libraries() -> None:
    """Hook each reference whose name is a module and a function, such as "flashinfer.norm:rmsnorm"."""
    for name in REFERENCES:
        module, _, path = name.partition(":")
        if path and not path.startswith(":"):
            after_import(module, functools.partial(hook_function, name, path))


def hook_function(reference: str, path: str, module: Any) -> None:
    """A release that lacks the function leaves whatever it has in its place uncomputed, and says so."""
    name, _, method = path.partition(".")
    owner = getattr(module, name, None) if method else module
    if owner is None or (function := getattr(owner, method or name, None)) is None:
        return
    signature = inspect.signature(function)

    @functools.wraps(function)
    @passes_on
    def call_and_compute(*args: Any, **kwargs: Any) -> Any:
        if DEVICE.thread.has_reference:  # the outer call's covers this one
            return function(*args, **kwargs)
        with DEVICE.answered_by_reference():
            result = function(*args, **kwargs)
        DEVICE.log.add_operator(reference)
        if DEVICE.values:
            with plain_torch():
                given = _arguments(reference, signature, signature.bind(*args, **kwargs).arguments)
                DEVICE.do(functools.partial(compute, reference, given, on_host(result)))
        return result

    setattr(owner, method or name, call_and_compute)


def _arguments(reference: str, signature: inspect.Signature, bound: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments as a reference takes them. One that is left at its default is not given."""
    taken, owner = REFERENCES[reference].taken, bound.pop("self", None)

    def is_default(key: str, item: Any) -> bool:
        return isinstance(item, int | float | str) and item == signature.parameters[key].default

    given = {key: item for key, item in bound.items() if key in taken or not is_default(key, item)}
    for key in taken:
        if key.startswith(_OF_THE_OBJECT) and hasattr(owner, attribute := key.removeprefix("own")):
            given[key] = getattr(owner, attribute)
    if "generator" in taken:
        given["generator"] = host_generator(given.get("generator"))
    return {key: on_host(item) for key, item in given.items()}
