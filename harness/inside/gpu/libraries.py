"""Libraries that compile CUDA when first called. Their Python runs, with its checks; their kernels do not."""

from __future__ import annotations

from typing import Any

from vllm_harness.inside.gpu.device import DEVICE
from vllm_harness.inside.gpu.patching import after_import, replace


def stand_in_for_compilers() -> None:
    after_import("flashinfer.jit.core", _build_no_flashinfer)


class _Unbuilt:
    def __init__(self, library: str) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def call(*_: Any, **__: Any) -> Any:
            DEVICE.lacks(f"{self._library} {name}")
            return [0] * 16 if "plan" in name else None

        return call


def _build_no_flashinfer(core: Any) -> None:
    for kind in (core.JitSpec, *core.JitSpec.__subclasses__()):
        replace(kind, "build_and_load", lambda *_, **__: _Unbuilt("FlashInfer"))
