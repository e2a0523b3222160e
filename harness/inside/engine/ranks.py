"""One rank of a parallel engine, with the others simulated: they agree with it, and nothing is connected."""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from vllm_harness.inside.engine.patching import after_import, replace, replace_everywhere, returning
from vllm_harness.inside.handler import Unsupported

_COMMUNICATORS = "vllm.distributed.device_communicators"
# Each wraps a library that opens links between GPUs. vLLM falls back to torch's collectives without them.
_LINKS = {
    "pynccl": "PyNcclCommunicator",
    "custom_all_reduce": "CustomAllreduce",
    "symm_mem": "SymmMemCommunicator",
    "flashinfer_all_reduce": "FlashInferAllReduce",
    "flashinfer_pcie_ipc_all_reduce": "FlashInferPcieIpcAllReduce",
}


def simulate_other_ranks(gpus_per_node: int) -> None:
    _use_fake_process_groups()
    _place_ranks_on_nodes(gpus_per_node)
    _leave_links_unopened()


def _use_fake_process_groups() -> None:
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init(*_: Any, world_size: int, rank: int, **__: Any) -> None:
        init_process_group("fake", store=FakeStore(), world_size=world_size, rank=rank)

    def gather(results: list[Any], own: Any, *_: Any, **__: Any) -> None:
        results[:] = [own] * len(results)

    replace(dist, "init_process_group", init)
    replace(dist, "new_group", lambda ranks=None, *_, **__: new_group(ranks, backend="fake"))
    replace(dist, "all_gather_object", gather)
    for name in ("barrier", "all_reduce", "broadcast", "broadcast_object_list"):
        replace(dist, name, returning())


def _place_ranks_on_nodes(gpus_per_node: int) -> None:
    from vllm.distributed import parallel_state

    def in_the_same_node_as(group: Any, source_rank: int = 0) -> list[bool]:
        nodes = [rank // gpus_per_node for rank in dist.get_process_group_ranks(group)]
        return [node == nodes[source_rank] for node in nodes]

    replace_everywhere(parallel_state, "in_the_same_node_as", in_the_same_node_as)


def _leave_links_unopened() -> None:
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    def unopened(self: Any, *_: Any, **__: Any) -> None:
        self.available, self.disabled, self._ptr = False, True, 0

    def leave_unopened(class_name: str, module: Any) -> None:
        replace(getattr(module, class_name), "__init__", unopened)

    for module_name, class_name in _LINKS.items():
        after_import(f"{_COMMUNICATORS}.{module_name}", functools.partial(leave_unopened, class_name))
    replace(MessageQueue, "create_from_process_group", staticmethod(returning()))


def forbid_connections() -> None:
    """torch and ZeroMQ open these in C++, beyond the reach of the guard on Python's sockets."""
    import zmq

    def refuse(*_: Any, **__: Any) -> None:
        raise Unsupported("the case connects to other processes")

    replace(dist.TCPStore, "__init__", refuse)
    for name in ("connect", "bind"):
        replace(zmq.Socket, name, refuse)
