"""torch.distributed over forked ranks, not all of which need be real. Nothing is connected.

Without this, torch.distributed is the real one, with real Gloo and our NCCL.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.dispatcher import override
from vllm_harness.gpu.patching import replace, returning
from vllm_harness.gpu.ranks import exchanges, nccl
from vllm_harness.gpu.ranks.world import FORKED, Group
from vllm_harness.gpu.tensors import on_host, plain_torch


class _Done:
    wait = is_completed = staticmethod(returning(True))


class StatelessGroup:
    """Stands in for a process group that is made outside torch's world, over a socket of its own."""

    def __init__(self, members: Sequence[int]) -> None:
        self.members = list(members)

    def size(self) -> int:
        return len(self.members)

    def rank(self) -> int:
        return self.members.index(FORKED.rank)


def use_fake_groups() -> None:
    """Call this before vLLM is imported, which binds some of these names."""
    _make_fake_groups()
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
    _refuse_the_rest()


def members_of(group: Any) -> list[int]:
    if isinstance(group, StatelessGroup):
        return group.members
    return list(dist.get_process_group_ranks(group or dist.group.WORLD))


def _group(group: Any) -> Group:
    return Group(FORKED, members_of(group), "stateless" * isinstance(group, StatelessGroup))


def _place(group: Any, in_world: int | None, in_group: int | None) -> int:
    return members_of(group).index(in_world) if in_world is not None else in_group or 0


def _exchange(name: str, tensors: list[torch.Tensor], group: Any, *rest: Any) -> _Done:
    with plain_torch():
        work = functools.partial(getattr(exchanges, name), *on_host(tensors), _group(group), *rest)
        DEVICE.do(work) if tensors[0].is_cuda else work()
    return _Done()


def _reduction(op: Any) -> str:
    names = [
        name for name in exchanges.REDUCTIONS if op is None or op == getattr(dist.ReduceOp, name.upper())
    ]
    if not names:
        DEVICE.log.refuse(f"the reduction {op} has no stand-in")
    return names[0]


def all_reduce(tensor: torch.Tensor, op: Any = None, group: Any = None, async_op: bool = False) -> _Done:
    return _exchange("all_reduce", [tensor, tensor], group, _reduction(op))


def all_gather_into_tensor(
    output_tensor: Any, input_tensor: Any, group: Any = None, async_op: bool = False
) -> _Done:
    return _exchange("all_gather", [input_tensor, output_tensor], group)


def all_gather(
    tensor_list: list[Any], tensor: torch.Tensor, group: Any = None, async_op: bool = False
) -> _Done:
    all_gather_into_tensor(whole := tensor.new_zeros(len(members_of(group)), *tensor.shape), tensor, group)
    for target, part in zip(tensor_list, whole, strict=False):
        target.copy_(part)
    return _Done()


def gather(
    tensor: torch.Tensor, gather_list: Any = None, dst: Any = None, group: Any = None, **_: Any
) -> _Done:
    return all_gather(gather_list or [], tensor, group)


def reduce_scatter_tensor(output: Any, input: Any, op: Any = None, group: Any = None, **_: Any) -> _Done:
    return _exchange("reduce_scatter", [input, output], group, _reduction(op))


def all_to_all_single(
    output: Any,
    input: Any,
    output_split_sizes: Any = None,
    input_split_sizes: Any = None,
    group: Any = None,
    async_op: bool = False,
) -> _Done:
    return _exchange("all_to_all", [input, output], group, input_split_sizes or (), output_split_sizes or ())


def broadcast(
    tensor: Any, src: Any = None, group: Any = None, async_op: bool = False, group_src: Any = None
) -> _Done:
    nccl.latest_fake_group[:] = [_group(group)]
    return _exchange("broadcast", [tensor, tensor], group, _place(group, src, group_src))


def barrier(group: Any = None, *_: Any, **__: Any) -> _Done:
    return _Done()


def send(tensor: Any, dst: Any = None, group: Any = None, tag: int = 0, group_dst: Any = None) -> _Done:
    return _exchange("send", [tensor], group, _place(group, dst, group_dst))


class _Received(int, _Done):
    """`recv` gives the sender, and `irecv` something to wait for."""


def recv(tensor: Any, src: Any = None, group: Any = None, tag: int = 0, group_src: Any = None) -> _Received:
    _exchange("receive", [tensor], group, place := _place(group, src, group_src))
    return _Received(members_of(group)[place])


def batch_isend_irecv(p2p_op_list: list[Any]) -> list[Any]:
    return [
        item.op(item.tensor, item.peer, item.group)
        for item in sorted(p2p_op_list, key=lambda item: item.op is recv)
    ]


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    object_list[:] = FORKED.gather(members_of(group), obj)


def broadcast_object_list(object_list: list[Any], src: Any = None, group: Any = None, **named: Any) -> None:
    object_list[:] = FORKED.gather(members_of(group), object_list)[_place(group, src, named.get("group_src"))]


def _make_fake_groups() -> None:
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def init(*_: Any, world_size: int, rank: int, **__: Any) -> None:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        init_process_group("fake", store=FakeStore(), world_size=world_size, rank=rank)

    replace(dist, "init_process_group", init)
    replace(dist, "new_group", lambda ranks=None, *_, **__: new_group(ranks, backend="fake"))


def _refuse_the_rest() -> None:
    """A fake group would return from any other collective with nothing done."""

    def refuse(name: str, *_: Any, **__: Any) -> None:
        DEVICE.log.refuse(f"the collective {name.removeprefix('c10d::')} has no stand-in")

    for name in torch._C._dispatch_get_all_op_names():
        for key in ("CPU", "CUDA") if name.startswith("c10d::") else ():
            override(name, key, functools.partial(refuse, name))
