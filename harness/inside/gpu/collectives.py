"""torch.distributed over the world's ranks. Its groups are torch's fake ones, and nothing is connected."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist

from vllm_harness.inside.gpu import exchanges, nccl
from vllm_harness.inside.gpu.device import DEVICE
from vllm_harness.inside.gpu.patching import after_import, replace, replace_everywhere, returning
from vllm_harness.inside.gpu.ranks import WORLD
from vllm_harness.inside.gpu.tensors import on_host
from vllm_harness.inside.handler import Unsupported

_COMMUNICATORS = "vllm.distributed.device_communicators"
# Each maps the other GPUs' memory, to reduce faster than NCCL. vLLM falls back to NCCL without them.
_SHORTCUTS = {
    "custom_all_reduce": "CustomAllreduce",
    "symm_mem": "SymmMemCommunicator",
    "flashinfer_all_reduce": "FlashInferAllReduce",
    "flashinfer_pcie_ipc_all_reduce": "FlashInferPcieIpcAllReduce",
}


class _Done:
    wait = is_completed = staticmethod(returning(True))


def simulate_collectives() -> None:
    """Before vLLM is imported, which binds some of these names."""
    _use_fake_groups()
    for function in (
        *(all_reduce, all_gather, all_gather_into_tensor, reduce_scatter_tensor, all_to_all_single, gather),
        *(broadcast, barrier, send, recv, batch_isend_irecv, all_gather_object, broadcast_object_list),
    ):
        replace(dist, function.__name__, function)
    for name, function in (("all_gather", all_gather_into_tensor), ("reduce_scatter", reduce_scatter_tensor)):
        if hasattr(dist, f"{name}_single"):  # their newer names
            replace(dist, f"{name}_single", function)
    # P2POp takes no functions but these two, which it compares by identity.
    for owner in (dist, dist.distributed_c10d):
        replace(owner, "isend", send)
        replace(owner, "irecv", recv)
    _forbid_connections()
    after_import("vllm.distributed.parallel_state", _place_ranks_on_nodes)
    after_import("vllm.distributed.utils", _reduce_on_the_host_at_once)
    after_import(f"{_COMMUNICATORS}.shm_broadcast", _share_no_memory)
    after_import("torch.distributed._symmetric_memory", _map_no_peer_memory)
    after_import("vllm.v1.attention.ops.cp_common", _exchange_through_nccl)
    for module, name in _SHORTCUTS.items():
        after_import(f"{_COMMUNICATORS}.{module}", functools.partial(_leave_unopened, name))


def _map_no_peer_memory(symmetric_memory: Any) -> None:
    """Its allocator would kill the process, which has no driver to map memory with."""

    def empty(*_: Any, **__: Any) -> None:
        raise Unsupported("the case needs memory that is mapped between GPUs")

    replace(symmetric_memory, "empty", empty)


def _exchange_through_nccl(module: Any) -> None:
    """As vLLM does on a machine whose GPUs cannot map each other's memory."""
    if hasattr(module, "direct_cp_enabled"):
        replace(module, "direct_cp_enabled", returning(False))


def _members(group: Any) -> list[int]:
    return list(dist.get_process_group_ranks(group or dist.group.WORLD))


def _rank(group: Any, in_world: int | None, in_group: int | None) -> int:
    return in_world if in_world is not None else _members(group)[in_group or 0]


def _exchange(name: str, tensors: list[torch.Tensor], *rest: Any) -> _Done:
    work = functools.partial(getattr(exchanges, name), *on_host(tensors), *rest)
    DEVICE.do(work) if tensors[0].is_cuda else work()
    return _Done()


def _reduction(op: Any) -> str:
    return next((name for name in ("max", "min") if op == getattr(dist.ReduceOp, name.upper())), "sum")


def all_reduce(tensor: torch.Tensor, op: Any = None, group: Any = None, async_op: bool = False) -> _Done:
    return _exchange("all_reduce", [tensor, tensor], _members(group), _reduction(op))


def all_gather_into_tensor(
    output_tensor: Any, input_tensor: Any, group: Any = None, async_op: bool = False
) -> _Done:
    return _exchange("all_gather", [input_tensor, output_tensor], _members(group))


def all_gather(
    tensor_list: list[Any], tensor: torch.Tensor, group: Any = None, async_op: bool = False
) -> _Done:
    all_gather_into_tensor(whole := tensor.new_zeros(len(_members(group)), *tensor.shape), tensor, group)
    for target, part in zip(tensor_list, whole, strict=False):
        target.copy_(part)
    return _Done()


def gather(
    tensor: torch.Tensor, gather_list: Any = None, dst: Any = None, group: Any = None, **_: Any
) -> _Done:
    return all_gather(gather_list or [], tensor, group)


def reduce_scatter_tensor(output: Any, input: Any, op: Any = None, group: Any = None, **_: Any) -> _Done:
    return _exchange("reduce_scatter", [input, output], _members(group), _reduction(op))


def all_to_all_single(output: Any, input: Any, *_: Any, group: Any = None, **__: Any) -> _Done:
    return _exchange("all_to_all", [input, output], _members(group))


def broadcast(
    tensor: Any, src: Any = None, group: Any = None, async_op: bool = False, group_src: Any = None
) -> _Done:
    nccl.latest_group[:] = _members(group)
    return _exchange("broadcast", [tensor, tensor], _members(group), _rank(group, src, group_src))


def barrier(group: Any = None, *_: Any, **__: Any) -> _Done:
    return _Done()


def send(tensor: Any, dst: Any = None, group: Any = None, tag: int = 0, group_dst: Any = None) -> _Done:
    return _exchange("send", [tensor], _rank(group, dst, group_dst))


def recv(tensor: Any, src: Any = None, group: Any = None, tag: int = 0, group_src: Any = None) -> Any:
    _exchange("receive", [tensor], rank := _rank(group, src, group_src))
    return type("Received", (int, _Done), {})(
        rank
    )  # `recv` gives the sender, and `irecv` something to wait for


def batch_isend_irecv(p2p_op_list: list[Any]) -> list[Any]:
    return [
        item.op(item.tensor, item.peer, item.group)
        for item in sorted(p2p_op_list, key=lambda item: item.op is recv)
    ]


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    object_list[:] = WORLD.gather(_members(group), obj)


def broadcast_object_list(object_list: list[Any], src: Any = None, group: Any = None, **named: Any) -> None:
    members = _members(group)
    object_list[:] = WORLD.gather(members, object_list)[
        members.index(_rank(group, src, named.get("group_src")))
    ]


def _use_fake_groups() -> None:
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init(*_: Any, world_size: int, rank: int, **__: Any) -> None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        init_process_group("fake", store=FakeStore(), world_size=world_size, rank=rank)

    replace(dist, "init_process_group", init)
    replace(dist, "new_group", lambda ranks=None, *_, **__: new_group(ranks, backend="fake"))


def _place_ranks_on_nodes(parallel_state: Any) -> None:
    def in_the_same_node_as(group: Any, source_rank: int = 0) -> list[bool]:
        nodes = [rank // DEVICE.gpus for rank in _members(group)]
        return [node == nodes[source_rank] for node in nodes]

    replace_everywhere(parallel_state, "in_the_same_node_as", in_the_same_node_as)


def _reduce_on_the_host_at_once(module: Any) -> None:
    """Newer releases build this sum from sends between pairs of ranks, not all of which are real."""

    def cpu_all_reduce_(tensor: torch.Tensor, group: Any, *_: Any, **__: Any) -> torch.Tensor:
        all_reduce(tensor, group=group)
        return tensor

    module.cpu_all_reduce_ = cpu_all_reduce_


def _share_no_memory(module: Any) -> None:
    replace(module.MessageQueue, "create_from_process_group", staticmethod(returning()))


def _leave_unopened(name: str, module: Any) -> None:
    def unopened(self: Any, *_: Any, **__: Any) -> None:
        self.available, self.disabled, self._ptr = False, True, 0
        DEVICE.not_run.add("all-reduce through peer memory (NCCL took its place)")

    replace(getattr(module, name), "__init__", unopened)


def _forbid_connections() -> None:
    """torch and ZeroMQ open these in C++, beyond the reach of the guard on Python's sockets."""
    import zmq

    def refuse(*_: Any, **__: Any) -> None:
        raise Unsupported("the case connects to other processes")

    replace(dist.TCPStore, "__init__", refuse)
    for name in ("connect", "bind"):
        replace(zmq.Socket, name, refuse)
