"""Imports, before the fork, what children would otherwise each import for themselves."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import sys
from pathlib import Path
from typing import Any

from vllm_harness.gpu.patching import replace
from vllm_harness.strategies.engine.case import EngineCase

_IMPORTED_BY_CHILDREN = Path("imported")
_SHARED = ("vllm.", "transformers.", "torch.", "flashinfer", "triton.", "vllm_harness.", "cutlass", "numpy.")
_FOR_BUILD = ("vllm.v1.engine.core", "vllm.v1.worker.gpu_worker", "vllm.v1.worker.gpu.model_runner")
# Each reads a whole library, once in a process.
_SOURCE_DIGESTS = (("torch._inductor.codecache", "torch_key"), ("triton.runtime.cache", "triton_key"))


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
        if case.upto not in ("config", "build"):
            _remember_package_metadata()
            for module, name in _SOURCE_DIGESTS:
                with contextlib.suppress(ImportError, AttributeError):
                    getattr(importlib.import_module(module), name)()
        self._noted = len(sys.modules)

    def note_imports(self) -> None:
        """In a child, after a case."""
        if len(sys.modules) > self._noted:
            names = [name for name in list(sys.modules)[self._noted :] if name.startswith(_SHARED)]
            self._noted = len(sys.modules)
            with _IMPORTED_BY_CHILDREN.open("a") as file:
                file.write("".join(f"{name}\n" for name in names))


@functools.cache
def _remember_package_metadata() -> None:
    """FlashInfer's warm-up parses that of every installed package, twice."""
    kind: Any = importlib.metadata.PathDistribution
    parse = kind.metadata.fget
    parsed = {
        str(vars(package).get("_path")): package.metadata for package in importlib.metadata.distributions()
    }
    replace(kind, "metadata", property(lambda package: parsed.get(str(package._path)) or parse(package)))
