"""Collectives between two processes: through NCCL, through real Gloo, and through fake groups."""

import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist

from vllm_harness.gpu.errors import RankFailed
from vllm_harness.gpu.ranks import world
from vllm_harness.gpu.ranks.fake_groups import use_fake_groups
from vllm_harness.gpu.ranks.world import FORKED


def exchange(backend, rank, store, results):
    if backend == "fake":
        use_fake_groups()
        FORKED.fork([0, 1], 0, lambda rank: rank)
        rank = FORKED.rank
    torch.cuda.set_device(rank)
    dist.init_process_group(backend, init_method=f"file://{store}", world_size=2, rank=rank)
    device = "cpu" if backend == "gloo" else "cuda"
    dist.all_reduce(product := torch.tensor([2.0 + rank], device=device), dist.ReduceOp.PRODUCT)
    given, taken = torch.arange(3.0, device=device) + 10 * rank, torch.zeros((2, 4)[rank], device=device)
    dist.all_to_all_single(taken, given, [1 + rank] * 2, [1, 2])
    dist.broadcast(given, 1)
    results.put((rank, product.tolist(), taken.tolist(), given.tolist()))
    multiprocessing.Event().wait()


@pytest.mark.parametrize("backend", ["nccl", "gloo", "fake"])
def test_reductions_and_split_sizes_are_honoured(backend, tmp_path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    forks = multiprocessing.get_context("fork")
    results, ranks = forks.Queue(), range(1 if backend == "fake" else 2)
    processes = [
        forks.Process(target=exchange, args=(backend, rank, tmp_path / "store", results)) for rank in ranks
    ]
    try:
        for process in processes:
            process.start()
        answers = sorted(results.get(timeout=60) for _ in range(2))
    finally:
        for process in processes:
            process.kill()
    assert answers == [(0, [6], [0, 10], [10, 11, 12]), (1, [6], [1, 2, 11, 12], [10, 11, 12])]


def wait_alone(is_joined, results):
    """Rank 1 is busy for longer than it takes to see a deadlock, and then joins or goes idle."""
    world._DEADLOCK_SECONDS = 0.05
    FORKED.fork([0, 1], 0, lambda rank: rank, lambda: "deadlock")
    if FORKED.rank:
        time.sleep(0.5)
        if is_joined:
            FORKED.gather([0, 1], 1)
        FORKED.receive(0, "an order", in_collective=False)
    try:
        results.put(FORKED.gather([0, 1], 0))
    except RankFailed as failure:
        results.put(failure.args[0])


@pytest.mark.parametrize(("is_joined", "result"), [(True, [0, 1]), (False, "deadlock")])
def test_a_deadlock_is_told_from_a_slow_rank(is_joined, result):
    forks = multiprocessing.get_context("fork")
    (process := forks.Process(target=wait_alone, args=(is_joined, results := forks.Queue()))).start()
    try:
        assert results.get(timeout=60) == result
    finally:
        process.kill()
