"""Lets a worker's vLLM run on forked ranks that are not connected, and not all real."""

from __future__ import annotations

import functools
from typing import Any

import torch

from vllm_harness.gpu import SoftwareGpu
from vllm_harness.gpu.errors import Unsupported
from vllm_harness.gpu.patching import after_import, replace, replace_everywhere, returning
from vllm_harness.gpu.ranks.fake_groups import all_reduce, members_of, use_fake_groups

_SHARED_MEMORY_QUEUES = "vllm.distributed.device_communicators.shm_broadcast"


def simulate_ranks(gpu: SoftwareGpu) -> None:
    """Call this before vLLM is imported."""
    use_fake_groups()
    _forbid_connections()
    after_import("vllm.distributed.parallel_state", functools.partial(_place_ranks_on_nodes, gpu))
    after_import("vllm.distributed.utils", _reduce_on_the_host_at_once)
    after_import(_SHARED_MEMORY_QUEUES, _share_no_memory)


def _place_ranks_on_nodes(gpu: SoftwareGpu, parallel_state: Any) -> None:
    def in_the_same_node_as(group: Any, source_rank: int = 0) -> list[bool]:
        nodes = [rank // gpu.count for rank in members_of(group)]
        return [node == nodes[source_rank] for node in nodes]

    replace_everywhere(parallel_state, "in_the_same_node_as", in_the_same_node_as, package="vllm")


def _reduce_on_the_host_at_once(module: Any) -> None:
    """Newer releases build this sum from sends between pairs of ranks, not all of which are real."""

    def cpu_all_reduce_(tensor: torch.Tensor, group: Any, *_: Any, **__: Any) -> torch.Tensor:
        all_reduce(tensor, group=group)
        return tensor

    module.cpu_all_reduce_ = cpu_all_reduce_


def _share_no_memory(module: Any) -> None:
    replace(module.MessageQueue, "create_from_process_group", staticmethod(returning()))


def _forbid_connections() -> None:
    """torch and ZeroMQ open these in C++, beyond the reach of the guard on Python's sockets."""
    import zmq

    def refuse(*_: Any, **__: Any) -> None:
        raise Unsupported("the case connects to other processes")

    replace(torch.distributed.TCPStore, "__init__", refuse)
    for name in ("connect", "bind"):
        replace(zmq.Socket, name, refuse)
