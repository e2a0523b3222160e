"""What each compiled operator computes, from the arguments that it was really given.

A reference stands for a CUDA kernel, which cannot run here. `registry.py` says how one is declared.
"""

import importlib
import pkgutil

from vllm_harness.gpu.references.registry import compute, exists

__all__ = ["compute", "exists"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
