"""Addresses that are reserved and not mapped, as in an extensible KV cache or an engine that sleeps.

They are protected on the host too, so that a touch by any kernel or copy is caught as a segmentation fault.
It is logged, and the access then goes through.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import signal

from vllm_harness.gpu import memory
from vllm_harness.gpu.cuda.stand_ins import address_of
from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.log import KernelFault
from vllm_harness.gpu.own_work import own_work

_libc = ctypes.CDLL(None)
# glibc's struct sigaction on x86-64, in words, and the place of the address in a siginfo_t, in bytes.
_Action, _FLAGS, _WITH_INFO, _ADDRESS = ctypes.c_uint64 * 19, 17, 4, 16
_earlier_action = _Action()


def map_in(address: int, size: int) -> None:
    _protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)


def unmap(address: int, size: int) -> None:
    _catch_faults()
    map_in(address, size)
    memory.clear(address, size)
    _protect(address, size, 0)


def _protect(address: int, size: int, access: int) -> None:
    _libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access)


def _catch_faults() -> None:
    """Go ahead of the present handler, such as Python's faulthandler, which may have come after ours."""
    present, own = _Action(), _own_action()
    _libc.sigaction(signal.SIGSEGV, own, present)
    if present[0] != own[0]:
        ctypes.memmove(_earlier_action, present, ctypes.sizeof(present))


@functools.cache
def _own_action() -> ctypes.Array[ctypes.c_uint64]:
    action = _Action(address_of(_on_fault))
    action[_FLAGS] = _WITH_INFO
    return action


def _on_fault(_signal: int, info: int) -> None:
    address = ctypes.c_uint64.from_address(info + _ADDRESS).value
    if not memory.holds(address):  # a real crash, which happens again under the earlier handler
        _libc.sigaction(signal.SIGSEGV, _earlier_action, None)
        return
    map_in(address - address % memory.GRANULE, memory.GRANULE)
    kernel = own_work(of=os.getpid()).rpartition(" ")[2].replace("::", ".") or "memcpy"
    DEVICE.log.add_fault(
        KernelFault(
            kind="stray",
            where=f"CUDA:{kernel}",
            line=0,
            access="load or store",
            argument="memory that is not mapped",
            detail="which a GPU reports as an illegal memory access",
        )
    )
