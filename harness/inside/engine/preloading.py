"""Imports, before the fork, what children would otherwise each import for themselves."""

from __future__ import annotations

import contextlib
import importlib
import sys
from pathlib import Path

from vllm_harness.strategies.engine.case import EngineCase

_IMPORTED_BY_CHILDREN = Path("imported")
_SHARED = ("vllm.", "transformers.", "torch.", "flashinfer", "triton.", "vllm_harness.")
_FOR_BUILD = ("vllm.v1.engine.core", "vllm.v1.worker.gpu_worker", "vllm.v1.worker.gpu.model_runner")


class Preloader:
    def __init__(self) -> None:
        self._noted = len(sys.modules)

    def load_for(self, case: EngineCase) -> None:
        """In the parent. A module that fails to load is left for a case to meet."""
        from vllm.model_executor.models.registry import ModelRegistry

        names = list(_FOR_BUILD) if case.upto != "config" else []
        if _IMPORTED_BY_CHILDREN.exists():
            names += _IMPORTED_BY_CHILDREN.read_text().split()
            _IMPORTED_BY_CHILDREN.unlink()
        for name in names:
            if name not in sys.modules:
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
        with contextlib.suppress(Exception):
            ModelRegistry._try_inspect_model_cls(case.target_json["architectures"][0])
        # transformers builds this table, a quarter of a build's time, when it first makes a model.
        if conversions := sys.modules.get("transformers.conversion_mapping"):
            with contextlib.suppress(Exception):
                conversions.get_checkpoint_conversion_mapping("llama")
        self._noted = len(sys.modules)

    def note_imports(self) -> None:
        """In a child, after a case."""
        if len(sys.modules) > self._noted:
            names = [name for name in list(sys.modules)[self._noted :] if name.startswith(_SHARED)]
            self._noted = len(sys.modules)
            with _IMPORTED_BY_CHILDREN.open("a") as file:
                file.write("".join(f"{name}\n" for name in names))
