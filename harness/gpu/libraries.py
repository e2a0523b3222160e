"""Libraries that compile CUDA when first called. Their Python runs, with its checks; their kernels do not."""

from __future__ import annotations

from typing import Any, NoReturn

from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.patching import after_import, replace, replace_present, returning

# What a call gives back, by a word of its name, where the caller only hands that on or sizes a buffer by it.
_ANSWERS: dict[str, Any] = {"plan": [0] * 16, "workspace_size": 1 << 20, "tactic_count": 1, "_num": 1}


def stand_in_for_compilers() -> None:
    after_import("flashinfer.jit.core", _build_no_flashinfer)
    after_import("flashinfer.jit.cubin_loader", _download_no_flashinfer)
    after_import("flashinfer.jit.trtllm_gen_metainfo", _read_no_manifest)
    after_import("flashinfer.autotuner", _time_no_tactics)
    after_import("cutlass.cute", lambda cute: replace(cute, "compile", _CuteCompiler()))
    after_import("cutlass.utils.hardware_info", _count_clusters)
    after_import("humming.kernel.humming", _build_no_humming)
    after_import("cudnn", _start_no_cudnn)
    after_import("tilelang.jit", _build_no_tilelang)
    after_import("torch.distributed._symmetric_memory", _map_no_peer_memory)


class _Unbuilt:
    """A library that was never built, one of its functions, or the result of a call, which has no value."""

    def __init__(self, library: str, function: str = "kernel", *, is_result: bool = False) -> None:
        self._library, self._function = library, function
        # An error in a function that holds such a result is no finding: see stand_in_errors.py.
        self.never_computed = f"{library} {function}" if is_result else ""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Unbuilt(self._library, name)

    def __call__(self, *_: Any, **__: Any) -> Any:
        name = f"{self._library} {self._function}"
        result = _Unbuilt(self._library, self._function, is_result=True)
        answers = [answer for word, answer in _ANSWERS.items() if word in self._function]
        if answers:  # only another kernel reads these, and that one has a reference or is logged itself
            DEVICE.log.not_run.add(name)
        else:
            DEVICE.lacks(name)
        if "plan_with_staged" in self._function:  # vLLM may read this plan, so it cannot be made up
            return result, 0
        return next(iter(answers), result)

    def __getitem__(self, _key: Any) -> Any:
        return self

    def _needed(self, *_: Any) -> NoReturn:
        DEVICE.log.refuse(f"the case needs the result of {self._library} {self._function}, which needs nvcc")

    __iter__ = __len__ = __int__ = __index__ = __float__ = __lt__ = __gt__ = __add__ = __mul__ = _needed
    __dlpack__ = __dlpack_device__ = _needed

    def __bool__(self) -> bool:
        return True


class _CuteCompiler:
    def __getitem__(self, _options: Any) -> _CuteCompiler:
        return self

    def __call__(self, kernel: Any, *_: Any, **__: Any) -> _Unbuilt:
        return _Unbuilt("CuTe DSL", getattr(kernel, "__name__", type(kernel).__name__))


def _count_clusters(hardware_info: Any) -> None:
    """It would compile a kernel, only to ask the driver how many clusters of it fit."""

    def most_clusters(_info: Any, cluster_size: int, *_: Any, **__: Any) -> int:
        return DEVICE.gpu.multiprocessors // cluster_size

    replace(hardware_info.HardwareInfo, "get_max_active_clusters", most_clusters)


def _build_no_flashinfer(core: Any) -> None:
    for kind in (core.JitSpec, *core.JitSpec.__subclasses__()):
        replace(kind, "build_and_load", lambda *_, **__: _Unbuilt("FlashInfer"))


def _build_no_tilelang(jit: Any) -> None:
    """Each kernel's Python is still traced, with its asserts."""
    replace(jit, "compile", lambda traced, **_: _Unbuilt("TileLang", str(traced.attrs["global_symbol"])))


def _build_no_humming(kernels: Any) -> None:
    """Its launcher reads each kernel's binary. Compiling them takes so long that it would pass for a hang."""

    def prepare(_kernel: Any) -> NoReturn:
        DEVICE.log.refuse("the case needs the result of compiling Humming's kernels")

    replace(kernels.HummingKernel, "prepare", prepare)


def _download_no_flashinfer(loader: Any) -> None:
    """Headers and binaries, which only a build reads."""
    replace_present(loader, dict.fromkeys(("get_artifact", "get_cubin"), returning(b"unbuilt")))
    checks = ("get_meta_hash", "verify_symlinked_headers", "ensure_symlink", "setup_cubin_loader")
    replace_present(loader, dict.fromkeys(checks, returning("")))


def _read_no_manifest(manifests: Any) -> None:
    """It is one of the headers that were not downloaded."""
    replace(manifests, "filter_metainfo", returning(("unbuilt", 1, 0)))


def _time_no_tactics(autotuner: Any) -> None:
    """Out of its tuning mode, FlashInfer takes the default tactic."""
    replace(autotuner.AutoTuner, "choose_one", lambda _tuner, custom_op, runners, *_, **__: (runners[0], -1))


def _map_no_peer_memory(symmetric_memory: Any) -> None:
    """Its allocator would kill the process, which has no driver to map memory with."""

    def empty(*_: Any, **__: Any) -> None:
        DEVICE.log.refuse("the case needs memory that is mapped between GPUs")

    replace(symmetric_memory, "empty", empty)


def _start_no_cudnn(cudnn: Any) -> None:
    """It holds a CUDA runtime of its own, which would find no device."""

    def create_handle() -> NoReturn:
        DEVICE.log.refuse("the case needs the result of cuDNN's graphs")

    replace(cudnn, "create_handle", create_handle)
