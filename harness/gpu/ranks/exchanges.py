"""Collectives on host tensors. NCCL's and the fake groups' both end here. Peers count within a group."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vllm_harness.gpu.device import DEVICE
from vllm_harness.gpu.ranks.world import Group

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sum": lambda parts: parts.sum(0),
    "product": lambda parts: parts.prod(0),
    "max": lambda parts: parts.amax(0),
    "min": lambda parts: parts.amin(0),
    "avg": lambda parts: parts.sum(0) / len(parts),
    "band": lambda parts: functools.reduce(torch.bitwise_and, parts),
    "bor": lambda parts: functools.reduce(torch.bitwise_or, parts),
    "bxor": lambda parts: functools.reduce(torch.bitwise_xor, parts),
}
REDUCTIONS = tuple(_REDUCTIONS)


def _is_moved(tensor: Tensor, group: Group | None = None) -> bool:
    """Shapes mode moves no activations. Nor can any mode have those of a rank that is not there."""
    if tensor.is_floating_point() and group and not group.world.are_real(group.members):
        DEVICE.leave_uncomputed("a collective with ranks that are not real")
    return DEVICE.values or not tensor.is_floating_point()


def _bytes(tensor: Tensor) -> bytes:
    dense = tensor.contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def _like(tensor: Tensor, data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(tensor.shape) if data else tensor


def _everyones(tensor: Tensor, group: Group) -> Tensor:
    given = group.world.gather(group.members, _bytes(tensor), group.channel)
    return torch.stack([_like(tensor, data) for data in given])


def _reduced(tensor: Tensor, group: Group, reduction: str) -> Tensor:
    parts, members = _everyones(tensor, group), group.members
    is_table = not tensor.is_floating_point() and tensor.dim() and tensor.shape[-1] == len(members)
    if is_table and not group.world.are_real(members):
        real = map(group.world.stand_in_for, members)
        places = [members.index(rank) if rank in members else group.own for rank in real]
        columns = torch.stack([part[..., place] for part, place in zip(parts, places, strict=True)], -1)
        # Each rank fills a column of its own, and one that is not real does as its stand-in.
        if columns.count_nonzero() == parts.count_nonzero():
            return columns
    return _REDUCTIONS[reduction](
        parts.float() if tensor.is_floating_point() and tensor.itemsize < 4 else parts
    )


def all_reduce(source: Tensor, target: Tensor, group: Group, reduction: str) -> None:
    if _is_moved(source, group):
        target.copy_(_reduced(source, group, reduction))


def reduce(source: Tensor, target: Tensor, group: Group, reduction: str, root: int) -> None:
    all_reduce(source, target if root == group.own else torch.empty_like(source), group, reduction)


def reduce_scatter(source: Tensor, target: Tensor, group: Group, reduction: str) -> None:
    if _is_moved(source, group):
        rows = _reduced(source.reshape(len(group.members), -1, 1), group, reduction)
        target.copy_(rows[group.own].view(target.shape))


def all_gather(source: Tensor, target: Tensor, group: Group) -> None:
    if _is_moved(source, group):
        target.copy_(_everyones(source, group).view(target.shape))


def all_to_all(
    source: Tensor, target: Tensor, group: Group, sent: Sequence[int] = (), received: Sequence[int] = ()
) -> None:
    """`sent` and `received` are the rows for each member. Without them, each gets an equal share."""
    if not _is_moved(source, group):
        return

    def shares(tensor: Tensor, rows: Sequence[int]) -> Sequence[Tensor]:
        return tensor.split(list(rows) or [len(tensor) // len(group.members)] * len(group.members))  # type: ignore[no-any-return]

    table = group.world.gather(group.members, list(map(_bytes, shares(source, sent))))
    for share, given in zip(shares(target, received), table, strict=True):
        if len(given[group.own]) == share.nbytes:
            share.copy_(_like(share, given[group.own]))
        elif group.world.are_real(group.members):
            DEVICE.log.misuses.add("the ranks of an all-to-all disagree about its split sizes")


def broadcast(source: Tensor, target: Tensor, group: Group, root: int) -> None:
    world = group.world
    if world.stand_in_for(group.members[root]) != world.rank:
        receive(target, group, root)
        return
    if not _is_moved(source, group):
        return
    for peer in set(map(world.stand_in_for, group.members)) - {world.rank}:
        world.send(peer, "tensor", _bytes(source))
    if source.data_ptr() not in (0, target.data_ptr()) and source.shape == target.shape:
        target.copy_(source)


def send(source: Tensor, group: Group, peer: int) -> None:
    if _is_moved(source):
        group.world.send(group.members[peer], "tensor", _bytes(source))


def receive(target: Tensor, group: Group, peer: int) -> None:
    if _is_moved(target) and (data := group.world.receive(group.members[peer], "tensor")) is not None:
        target.copy_(_like(target, data))
