"""A digest of a built drafter, by which to tell whether a setting made any difference to it."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch


def drafter_fingerprint(speculator: Any, target: torch.nn.Module) -> str:
    """The target counts too, since it is told which hidden states to hand over. Config objects do not."""
    draft = getattr(speculator, "model", None)
    modules = [*target.modules(), *(draft.modules() if isinstance(draft, torch.nn.Module) else ())]
    kernels = [module.impl for module in modules if hasattr(module, "impl")]
    state = [(type(part).__name__, sorted(_settings(part))) for part in (speculator, *modules, *kernels)]
    return hashlib.sha256(repr(state).encode()).hexdigest()[:16]


def _settings(part: Any) -> Iterator[tuple[str, str]]:
    for name, value in (vars(part) | getattr(part, "_parameters", {})).items():
        if isinstance(value, torch.Tensor):
            yield name, str(tuple(value.shape))
        elif inspect.isroutine(value):
            yield name, value.__name__
        elif _is_number(value):  # no strings: they hold paths, which differ for any two configs
            yield name, repr(value)


def _is_number(value: Any) -> bool:
    if isinstance(value, list | tuple | set):
        return all(map(_is_number, value))
    return value is None or isinstance(value, int | float)
