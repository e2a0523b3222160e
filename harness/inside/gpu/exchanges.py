"""Collectives on host tensors, between the ranks of the world. NCCL's and torch's both end here."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence

import torch

from vllm_harness.inside.gpu.device import DEVICE
from vllm_harness.inside.gpu.ranks import WORLD

Members = Sequence[int]
_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.sum,
    "prod": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}


def _counts(tensor: torch.Tensor, members: Members = ()) -> bool:
    """Shapes mode moves no activations. Nor can any mode have those of a rank that is not there."""
    if tensor.is_floating_point() and not WORLD.are_real(members):
        DEVICE.not_computed.add("a collective with ranks that are not real")
    return DEVICE.values or not tensor.is_floating_point()


def _bytes(tensor: torch.Tensor) -> bytes:
    dense = tensor.contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def _like(tensor: torch.Tensor, data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=tensor.dtype).view(tensor.shape) if data else tensor


def _everyones(tensor: torch.Tensor, members: Members) -> torch.Tensor:
    return torch.stack([_like(tensor, data) for data in WORLD.gather(members, _bytes(tensor))])


def _reduced(tensor: torch.Tensor, members: Members, reduction: str) -> torch.Tensor:
    parts, own = _everyones(tensor, members), members.index(WORLD.rank)
    is_table = not tensor.is_floating_point() and tensor.dim() and tensor.shape[-1] == len(members)
    if (
        is_table
        and not WORLD.are_real(members)
        and tensor.count_nonzero() == tensor[..., own].count_nonzero()
    ):
        return tensor[
            ..., own, None
        ].clone()  # each rank fills a column of its own, and the others are like it
    wide = parts.float() if tensor.is_floating_point() else parts
    return _REDUCTIONS[reduction](wide, 0) if reduction in _REDUCTIONS else wide.mean(0)


def all_reduce(source: torch.Tensor, target: torch.Tensor, members: Members, reduction: str) -> None:
    if _counts(source, members):
        target.copy_(_reduced(source, members, reduction))


def reduce(source: torch.Tensor, target: torch.Tensor, members: Members, reduction: str, root: int) -> None:
    all_reduce(source, target if root == WORLD.rank else torch.empty_like(source), members, reduction)


def reduce_scatter(source: torch.Tensor, target: torch.Tensor, members: Members, reduction: str) -> None:
    if _counts(source, members):
        rows = _reduced(source.reshape(len(members), -1, 1), members, reduction)
        target.copy_(rows[members.index(WORLD.rank)].view(target.shape))


def all_gather(source: torch.Tensor, target: torch.Tensor, members: Members) -> None:
    if _counts(source, members):
        target.copy_(_everyones(source, members).view(target.shape))


def all_to_all(source: torch.Tensor, target: torch.Tensor, members: Members) -> None:
    if _counts(source, members) and source.numel() == target.numel():
        table = _everyones(source, members).view(len(members), len(members), -1)
        target.copy_(table[:, members.index(WORLD.rank)].reshape(target.shape))


def broadcast(source: torch.Tensor, target: torch.Tensor, members: Members, root: int) -> None:
    if WORLD.stand_in_for(root) != WORLD.rank:
        receive(target, root)
        return
    for peer in set(map(WORLD.stand_in_for, members)):
        send(source, peer)
    if (
        _counts(source, members)
        and source.data_ptr() not in (0, target.data_ptr())
        and source.shape == target.shape
    ):
        target.copy_(source)


def send(source: torch.Tensor, rank: int) -> None:
    if _counts(source):
        WORLD.send(rank, "tensor", _bytes(source))


def receive(target: torch.Tensor, rank: int) -> None:
    if _counts(target) and (data := WORLD.receive(rank, "tensor")) is not None:
        target.copy_(_like(target, data))
