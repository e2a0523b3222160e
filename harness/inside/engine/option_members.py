"""What a list- or table-valued option is made of: its type, its documentation and the target's registries."""

from __future__ import annotations

import contextlib
import itertools
import pkgutil
import re
import typing
from collections.abc import Callable, Sequence
from typing import Any

from vllm_harness.inside.engine.option_values import alternatives, values_for

_MOST = 24
_LAYERS = ("qkv_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head", "embed_tokens", "experts")


def _named(name: str) -> Any:
    return pkgutil.resolve_name(f"vllm.{name}")


def _custom_ops(_: str) -> list[str]:
    module = _named("model_executor.custom_op")
    registry = getattr(module, "op_registry", None) or module.CustomOp.op_registry
    return ["all", "none", *(sign + name for name in sorted(registry) for sign in "+-")]


# By the end of an option's name. A registry that a release lacks leaves the words of the documentation.
_REGISTRIES: dict[str, Callable[[str], Sequence[str]]] = {
    r"custom_ops": _custom_ops,
    r"splitting_ops": lambda _: _named("config:CompilationConfig")._attention_ops,
    r"ir.op.priority\.\w+": lambda leaf: list(_named("ir.op:IrOp").registry[leaf].impls),
    r"per_kind": lambda _: [kind.value for kind in _named("v1.kv_cache_interface:KVCacheSpecKind")],
    r"skip-layers": lambda _: ["0", "1", "3", "99", "sliding_window"],
    r"target-modules|offload-params|\.ignore": lambda _: _LAYERS,
}


def members_of(name: str, hint: Any, documentation: str) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    """Its members, and for a table its keys."""
    words = re.findall(r"""["'`]([+-]?[A-Za-z]\w*)["'`]""", documentation)
    for pattern, read in _REGISTRIES.items():
        if re.search(f"({pattern})$", name):
            with contextlib.suppress(ImportError, AttributeError, KeyError):
                words = list(read(name.rpartition(".")[2]))
    words = list(dict.fromkeys(words))
    for kind in alternatives(hint):
        origin, arguments = typing.get_origin(kind), typing.get_args(kind)
        if origin in (list, set, frozenset) and arguments:
            return _items(arguments[0], words), ()
        if origin is dict and arguments and words and (items := _items(arguments[1], ())):
            return items, tuple(words)
    return (), ()


def _items(hint: Any, words: Sequence[str]) -> tuple[Any, ...]:
    if typing.get_origin(hint) is tuple and ... not in (parts := typing.get_args(hint)):
        return tuple(map(list, itertools.product(*(_items(part, ())[:4] for part in parts))))
    values, edges = values_for(hint, None, {}, words)
    return (*values, *edges) if words else (*values[:2], *edges[:1], *values[2:_MOST])
