"""A stand-in for NCCL, which vLLM calls both directly and through torch.distributed."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import threading
from collections.abc import Callable
from typing import Any

from vllm_harness.gpu.cuda import elf, headers, stand_ins
from vllm_harness.gpu.cuda.properties import current_device
from vllm_harness.gpu.cuda.stand_ins import SUCCESS, Function, Native, low, put
from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.ranks.world import Group, Mailboxes

_DTYPES = (
    *("int8", "uint8", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
)
_REDUCTIONS = ("sum", "product", "max", "min", "avg")
_VERSION, _ID_BYTES = 22800, 128
_TEXT = ctypes.create_string_buffer(b"the software GPU could not do this collective")
_WITHOUT_EFFECT = re.compile("Destroy|Finalize|Abort|Comm(Register|Deregister)")
# With fake groups, a communicator is made for the group over which its id has just been broadcast.
latest_fake_group: list[Group] = []
_communicators: dict[int, Group] = {}


class _Batch(threading.local):
    """The receives between ncclGroupStart and ncclGroupEnd wait, so that every send comes before them."""

    def __init__(self) -> None:
        self.depth = 0
        self.receives: list[Callable[[], None]] = []

    def start(self) -> None:
        self.depth += 1

    def end(self) -> None:
        self.depth -= 1
        while self.receives and not self.depth:
            self.receives.pop(0)()


_batch = _Batch()


def load_nccl() -> None:
    library = headers.find("nvidia", "*/lib/libnccl.so.*")
    functions: dict[str, Function] = {
        **dict.fromkeys(("ncclGetErrorString", "ncclGetLastError"), Native(returns=ctypes.addressof(_TEXT))),
        # The id is passed on the stack, and so comes after the six words that are in registers.
        **dict.fromkeys(
            ("ncclCommInitRank", "ncclCommInitRankConfig"),
            lambda answer, size, rank, _a, _b, _c, token: _open(answer, str(token), low(size), low(rank)),
        ),
        "ncclGetVersion": Native({0: ctypes.c_int(_VERSION)}),
        "ncclGetUniqueId": lambda answer: ctypes.memmove(answer, os.urandom(_ID_BYTES), _ID_BYTES) and 0,
        "ncclCommSplit": _split,
        "ncclCommGetAsyncError": Native({1: ctypes.c_int(0)}),
        "ncclCommCount": lambda handle, answer: put(answer, len(_communicators[handle].members)),
        "ncclCommUserRank": lambda handle, answer: put(answer, _communicators[handle].own),
        "ncclCommCuDevice": Native({1: current_device}),
        "ncclGroupStart": lambda: _batch.start(),
        "ncclGroupEnd": lambda: _batch.end(),
        "ncclAllReduce": functools.partial(_reduce, "all_reduce"),
        "ncclReduceScatter": functools.partial(_reduce, "reduce_scatter"),
        "ncclReduce": _reduce_to_root,
        "ncclAllGather": _gather,
        "ncclAlltoAll": _all_to_all,
        "ncclBroadcast": _broadcast,
        "ncclBcast": lambda data, size, kind, root, handle, on: _broadcast(
            data, data, size, kind, root, handle, on
        ),
        "ncclSend": functools.partial(_between_two, "send"),
        "ncclRecv": functools.partial(_between_two, "receive"),
    }
    stand_ins.load(
        library.name,
        elf.functions_of(library, defined=True),
        lambda name: functions.get(name) or (SUCCESS if _WITHOUT_EFFECT.search(name) else None),
    )


def _open(answer: int, name: str, size: int, rank: int) -> None:
    put(answer, handle := len(_communicators) + 1, ctypes.c_void_p)
    if latest_fake_group:
        _communicators[handle] = latest_fake_group[0]
    else:
        _communicators[handle] = Group(Mailboxes(DEVICE.folder / "nccl" / name, rank), range(size))


def _split(handle: int, colour: int, key: int, answer: int) -> None:
    parent = _communicators[handle]
    everyone = parent.world.gather(parent.members, (low(key), parent.own, low(colour), os.urandom(8).hex()))
    put(answer, 0, ctypes.c_void_p)
    if low(colour) >= 0:
        members = sorted(item for item in everyone if item[2] == low(colour))
        _open(answer, members[0][3], len(members), members.index(everyone[parent.own]))


def _exchange(
    name: str, dtype: int, buffers: list[tuple[int, int]], handle: int, stream: int, *rest: Any
) -> None:
    """torch is imported only now, since it has to find this library loaded."""
    import torch

    from vllm_harness.gpu.ranks import exchanges
    from vllm_harness.gpu.tensors import at_address, plain_torch

    def launch() -> None:
        with plain_torch():
            kind = getattr(torch, _DTYPES[low(dtype)])
            tensors = [at_address(address, count, kind) for address, count in buffers]
            DEVICE.note_launch(stream)
            DEVICE.do(
                functools.partial(getattr(exchanges, name), *tensors, _communicators[handle], *rest), stream
            )

    if name == "receive" and _batch.depth:
        _batch.receives.append(launch)
    else:
        launch()


def _size(handle: int) -> int:
    return len(_communicators[handle].members)


def _reduce(
    name: str, source: int, target: int, count: int, dtype: int, how: int, handle: int, on: int
) -> None:
    given = count * _size(handle) if name == "reduce_scatter" else count
    _exchange(name, dtype, [(source, given), (target, count)], handle, on, _REDUCTIONS[low(how)])


def _reduce_to_root(
    source: int, target: int, count: int, dtype: int, how: int, root: int, handle: int, on: int
) -> None:
    _exchange(
        "reduce", dtype, [(source, count), (target, count)], handle, on, _REDUCTIONS[low(how)], low(root)
    )


def _gather(source: int, target: int, count: int, dtype: int, handle: int, on: int) -> None:
    _exchange("all_gather", dtype, [(source, count), (target, count * _size(handle))], handle, on)


def _all_to_all(source: int, target: int, count: int, dtype: int, handle: int, on: int) -> None:
    _exchange("all_to_all", dtype, [(item, count * _size(handle)) for item in (source, target)], handle, on)


def _broadcast(source: int, target: int, count: int, dtype: int, root: int, handle: int, on: int) -> None:
    _exchange("broadcast", dtype, [(source or target, count), (target, count)], handle, on, low(root))


def _between_two(name: str, buffer: int, count: int, dtype: int, peer: int, handle: int, on: int) -> None:
    _exchange(name, dtype, [(buffer, count)], handle, on, low(peer))
