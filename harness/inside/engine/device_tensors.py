"""Tensors that say they are on a GPU, and live in host memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device

_CPU = torch.device("cpu")
_MARK = "simulated_device"  # kept on the storage, so that views and parameters share it


def _device_of(tensor: Any) -> Any:
    """The simulated GPU that a tensor is on, or None."""
    try:
        return getattr(tensor.untyped_storage(), _MARK, None)
    except (RuntimeError, ValueError):  # sparse, or not yet initialised
        return None


def _as_gpu(device: Any) -> Any:
    if device is None or isinstance(device, bool):
        return None
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else None


def place(result: Any, gpu: Any) -> Any:
    for tensor in result if isinstance(result, tuple | list) else (result,):
        if isinstance(tensor, torch.Tensor) and tensor.layout is torch.strided and not tensor.is_meta:
            setattr(tensor.untyped_storage(), _MARK, gpu)
    return result


def _move(tensor: Any, device: Any, **conversion: Any) -> Any:
    gpu = _as_gpu(device)
    if gpu is None and torch.device(device).type != "cpu":
        return tensor.to(device, **conversion)
    crosses = (gpu is None) != (_device_of(tensor) is None)
    conversion["copy"] = crosses or conversion.get("copy", False)
    return place(tensor.to(_CPU, **conversion), gpu)


def _to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    copy = kwargs.pop("copy", False)
    if args and isinstance(args[0], torch.Tensor):
        args = (_device_of(args[0]) or args[0].device, args[0].dtype)
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    layout = {"memory_format": memory_format} if memory_format else {}
    return _move(tensor, device or _device_of(tensor) or tensor.device, dtype=dtype, copy=copy, **layout)


_Tensor = torch.Tensor
_ANSWERS: dict[Any, Callable[..., Any]] = {
    _Tensor.device.__get__: lambda tensor: _device_of(tensor) or tensor.device,
    _Tensor.is_cuda.__get__: lambda tensor: _device_of(tensor) is not None,
    _Tensor.is_cpu.__get__: lambda tensor: tensor.is_cpu and _device_of(tensor) is None,
    _Tensor.get_device: lambda tensor: gpu.index if (gpu := _device_of(tensor)) else -1,
    _Tensor.to: _to,
    _Tensor.cuda: lambda tensor, device=None, *args, **kwargs: _move(tensor, device or "cuda"),
    _Tensor.cpu: lambda tensor, **kwargs: _move(tensor, _CPU),
    _Tensor.pin_memory: lambda tensor, *args, **kwargs: tensor,
    _Tensor.is_pinned: lambda tensor, *args, **kwargs: _device_of(tensor) is None,
    _Tensor.record_stream: lambda tensor, stream: None,
}


class GpuTensors(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if answer := _ANSWERS.get(func):
            return answer(*args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        device = kwargs.get("device")
        if device is None and func in default_device._device_constructors():
            device = default_device.CURRENT_DEVICE
        if device is None:
            first = args[0] if args else None
            first = first[0] if isinstance(first, tuple | list) and first else first
            gpu = _device_of(first) if isinstance(first, torch.Tensor) else None
        elif gpu := _as_gpu(device):
            kwargs["device"] = _CPU
            if func is torch.as_tensor and isinstance(args[0], torch.Tensor):
                return _move(args[0], gpu, dtype=kwargs.get("dtype"))
        result = func(*args, **kwargs)
        return place(result, gpu) if gpu else result


def simulate_gpu_tensors() -> None:
    """For the rest of the process."""
    generator = torch.Generator

    class HostGenerator(generator):  # type: ignore[misc, valid-type]
        def __new__(cls, device: Any = None) -> Any:
            return generator("cpu")

    torch.Generator = HostGenerator
    GpuTensors().__enter__()
