"""Reads a resolved engine config into plain data."""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
from typing import Any

import torch

# Different on every start, whatever the options.
_VOLATILE = re.compile(r"^_|(instance|engine)_id$|buffer_name$|_port$|_time$")
# The same objects, reached a second time.
_BACK_REFERENCES = {"target_model_config", "target_parallel_config", "model_arch_config"}
_OPAQUE = object()
_SCALARS = frozenset((type(None), bool, int, float, str))


@functools.cache
def _members(kind: type) -> tuple[tuple[str, ...], tuple[str, ...]]:
    fields = [field.name for field in dataclasses.fields(kind) if field.name not in _BACK_REFERENCES]
    readable = (property, functools.cached_property)
    properties = [name for name in dir(kind) if isinstance(getattr(kind, name, None), readable)]
    return _stable(fields), _stable(properties)


def _stable(names: list[str]) -> tuple[str, ...]:
    return tuple(name for name in names if not _VOLATILE.search(name))


@functools.cache
def _is_vllm_config(kind: type) -> bool:
    """transformers' configs are dataclasses too, and are the model's business."""
    return dataclasses.is_dataclass(kind) and not hasattr(kind, "model_type")


def plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if type(value) in (list, tuple) and _SCALARS.issuperset(map(type, value)):  # such as the graphs' sizes
        return list(value)
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple | set | frozenset):
        items = [plain(item) for item in value]
        if any(item is _OPAQUE for item in items):
            return _OPAQUE
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else items
    if isinstance(value, dict):
        return {str(key): item for key, raw in value.items() if (item := plain(raw)) is not _OPAQUE}
    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    return _OPAQUE


def read_settings(config: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """Every field and property by its dotted path, and the error of each property that cannot be read."""
    settings: dict[str, Any] = {}
    unreadable: dict[str, str] = {}

    def visit(part: Any, prefix: str) -> None:
        fields, properties = _members(part.__class__)
        for name in fields:
            value: Any = getattr(part, name, None)
            if type(value) in _SCALARS:
                settings[prefix + name] = value
            elif _is_vllm_config(value.__class__) and prefix.count(".") < 3:
                visit(value, f"{prefix}{name}.")
            elif (value := plain(value)) is not _OPAQUE:
                settings[prefix + name] = value
        for name in properties:
            try:
                value = plain(getattr(part, name))
            except Exception as error:
                unreadable[prefix + name] = type(error).__name__
            else:
                if value is not _OPAQUE:
                    settings[prefix + name] = value

    visit(config, "")
    return settings, unreadable
