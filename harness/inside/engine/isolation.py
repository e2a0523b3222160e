"""Undoes what a `config` case leaves behind, so that the next one need not pay for a fork."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

# Slow, and their answers depend only on their arguments and on what is installed.
_PURE_CACHES = {
    "_try_inspect_model_cls",
    "_try_load_model_cls",
    "_compute_kwargs",
    "_has_module",
    "_has_module_spec",
    "vllm_version_matches_substr",
    # These look for files in a model's folder, which never changes.
    "list_repo_files",
    "get_sentence_transformer_tokenizer_config",
    "try_get_dense_modules",
}


class Baseline:
    """The environment and vLLM's caches as they were before any case."""

    def __init__(self) -> None:
        self._environment = dict(os.environ)
        self._raw_environment = dict(os.environ._data)  # type: ignore[attr-defined]
        self._scanned: set[str] = set()
        self._module_count = 0
        self._caches: dict[int, Any] = {}
        self.find_caches()

    def find_caches(self) -> None:
        if len(sys.modules) == self._module_count:
            return
        self._module_count = len(sys.modules)
        for name, module in list(sys.modules.items()):
            if name.startswith("vllm.") and name not in self._scanned:
                self._scanned.add(name)
                members = list(vars(module).values())
                classes = [item for item in members if isinstance(item, type) and item.__module__ == name]
                for member in members + [item for owner in classes for item in vars(owner).values()]:
                    self._note(member.__func__ if type(member) in (classmethod, staticmethod) else member)

    def restore(self) -> None:
        if os.environ._data != self._raw_environment:  # type: ignore[attr-defined]
            os.environ.clear()
            os.environ.update(self._environment)
        self.find_caches()
        for cache in self._caches.values():
            cache.cache_clear()

    def _note(self, member: Any) -> None:
        if type(member) is functools._lru_cache_wrapper:
            name, module = getattr(member, "__name__", ""), getattr(member, "__module__", "") or ""
            if module.startswith("vllm.") and name not in _PURE_CACHES:
                self._caches[id(member)] = member
