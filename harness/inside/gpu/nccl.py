"""A stand-in for NCCL, which vLLM calls directly."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from vllm_harness.inside.gpu import cuda_headers, elf, stand_ins
from vllm_harness.inside.gpu.device import DEVICE
from vllm_harness.inside.gpu.stand_ins import Function, Native, low, put

_DTYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
)
_REDUCTIONS = ("sum", "prod", "max", "min", "mean")
_VERSION = 22800
_TEXT = ctypes.create_string_buffer(b"the software GPU could not do this collective")
# A communicator is made for the group over which its id has just been broadcast.
latest_group: list[int] = []
_communicators: list[list[int]] = [[]]


def load_nccl() -> None:
    library = cuda_headers.find("nvidia", "*/lib/libnccl.so.*")
    functions: dict[str, Function] = {
        "ncclGetVersion": Native({0: ctypes.c_int(_VERSION)}),
        "ncclGetErrorString": Native(returns=ctypes.addressof(_TEXT)),
        "ncclGetLastError": Native(returns=ctypes.addressof(_TEXT)),
        "ncclCommInitRank": _open,
        "ncclAllReduce": functools.partial(_reduce, "all_reduce"),
        "ncclReduceScatter": functools.partial(_reduce, "reduce_scatter"),
        "ncclReduce": _reduce_to_root,
        "ncclAllGather": _gather,
        "ncclBroadcast": _broadcast,
        "ncclSend": functools.partial(_between_two, "send"),
        "ncclRecv": functools.partial(_between_two, "receive"),
    }
    stand_ins.load(library.name, elf.functions_of(library, defined=True), functions, Native())


def _open(answer: int) -> None:
    put(answer, len(_communicators), ctypes.c_void_p)
    _communicators.append(list(latest_group))


def _exchange(name: str, dtype: int, buffers: list[tuple[int, int]], *rest: Any) -> None:
    """torch is imported only now, since it has to find this library loaded."""
    import torch

    from vllm_harness.inside.gpu import exchanges
    from vllm_harness.inside.gpu.tensors import at_address

    tensors = [at_address(address, count, getattr(torch, _DTYPES[low(dtype)])) for address, count in buffers]
    DEVICE.do(functools.partial(getattr(exchanges, name), *tensors, *rest))


def _reduce(name: str, source: int, target: int, count: int, dtype: int, reduction: int, handle: int) -> None:
    members = _communicators[handle]
    given = count * len(members) if name == "reduce_scatter" else count
    _exchange(name, dtype, [(source, given), (target, count)], members, _REDUCTIONS[low(reduction)])


def _reduce_to_root(
    source: int, target: int, count: int, dtype: int, reduction: int, root: int, handle: int
) -> None:
    members = _communicators[handle]
    _exchange(
        "reduce",
        dtype,
        [(source, count), (target, count)],
        members,
        _REDUCTIONS[low(reduction)],
        members[low(root)],
    )


def _gather(source: int, target: int, count: int, dtype: int, handle: int) -> None:
    members = _communicators[handle]
    _exchange("all_gather", dtype, [(source, count), (target, count * len(members))], members)


def _broadcast(source: int, target: int, count: int, dtype: int, root: int, handle: int) -> None:
    members = _communicators[handle]
    _exchange("broadcast", dtype, [(source or target, count), (target, count)], members, members[low(root)])


def _between_two(name: str, buffer: int, count: int, dtype: int, peer: int, handle: int) -> None:
    _exchange(name, dtype, [(buffer, count)], _communicators[handle][low(peer)])
