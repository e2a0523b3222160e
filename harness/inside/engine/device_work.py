"""Stands in for work on the GPU: compiled kernels are not run, and large tensors are never filled.

Shapes, dtypes and strides are all real. Values are real only in small tensors that no kernel wrote.
"""

from __future__ import annotations

import mmap
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_harness.inside.engine.device_tensors import place
from vllm_harness.inside.engine.patching import after_import, replace_everywhere
from vllm_harness.inside.handler import Unsupported
from vllm_harness.strategies.gpus import Gpu

_LARGE = 1 << 18  # elements
_MAP_NORESERVE = 0x4000
_META = torch.device("meta")
_FACTORIES = {
    "empty",
    "empty_strided",
    "zeros",
    "ones",
    "full",
    "rand",
    "randn",
    "new_empty",
    "new_zeros",
    "new_full",
}


def _untouched_like(meta: Any) -> Any:
    """Zero pages that cost nothing until they are written, however many there are."""
    size = meta.untyped_storage().nbytes()
    if meta.numel() < _LARGE:
        storage = torch.zeros(size, dtype=torch.uint8, device="cpu").untyped_storage()
    else:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    empty = torch.empty(0, dtype=meta.dtype, device="cpu")
    return empty.set_(storage, meta.storage_offset(), meta.shape, meta.stride())


def _shapes_only(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def to_meta(tensor: Any) -> Any:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)

    schema = func._schema
    if schema.is_mutable and schema.returns and schema.returns[0].alias_info:
        return kwargs.get("out", args[0])
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in schema.arguments):
        meta_kwargs["device"] = _META
    return tree_map_only(torch.Tensor, _untouched_like, func(*meta_args, **meta_kwargs))


def _is_large(func: Any, args: Any, tensors: list[Any]) -> bool:
    if func.overloadpacket.__name__ in _FACTORIES:
        shape = next((item for item in args if isinstance(item, list | tuple)), ())
        return bool(torch.Size(shape).numel() >= _LARGE)
    return any(tensor.numel() >= _LARGE for tensor in tensors)


def _launch(func: Any, args: Any, kwargs: dict[str, Any], gpu: Gpu) -> Any:
    """An operator that exists for CUDA alone."""
    name = func.name()
    if func.namespace == "vllm":  # written in Python, around kernels
        with DeviceWork(gpu):
            return func._op_dk(torch._C.DispatchKey.CUDA, *args, **kwargs)
    if not func._schema.returns:
        return None
    try:
        return _shapes_only(func, args, kwargs)
    except (NotImplementedError, RuntimeError):
        raise Unsupported(f"start-up needs the result of the CUDA kernel {name}") from None


class DeviceWork(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and the wrapper that says so is slow

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        if kwargs.get("device") == _META or any(tensor.is_meta for tensor in tensors):
            return func(*args, **kwargs)
        if "view_from_cpu_tensor" in func.name():  # unified addressing: the GPU's view of pinned memory
            return place(torch.from_dlpack(args[0].detach()), torch.device("cuda:0"))
        if "get_max_shared_memory_per_block" in func.name():
            return self._gpu.shared_memory
        if func.namespace != "aten":
            on_gpu = tensors and func.has_kernel_for_dispatch_key("CUDA") and func.namespace != "c10d"
            return _launch(func, args, kwargs, self._gpu) if on_gpu else func(*args, **kwargs)
        if _is_large(func, args, tensors):
            try:
                return _shapes_only(func, args, kwargs)
            except (NotImplementedError, RuntimeError):
                pass  # the result's shape depends on values, or the call is wrong: let torch itself say
        try:
            return func(*args, **kwargs)
        except (NotImplementedError, RuntimeError) as error:
            if "not implemented for" not in str(error) and "'CPU' backend" not in str(error):
                raise
            return _shapes_only(func, args, kwargs)  # a dtype or operator that only the GPU has


def simulate_device_work(gpu: Gpu) -> None:
    """For the rest of the process."""
    after_import("vllm.utils.deep_gemm", _leave_scales_as_they_are)
    DeviceWork(gpu).__enter__()


def _leave_scales_as_they_are(deep_gemm: Any) -> None:
    """Stands in for the kernel that rearranges block scales, which is called past torch's dispatch modes."""
    replace_everywhere(deep_gemm, "transform_sf_into_required_layout", lambda sf, *_, **__: sf)
