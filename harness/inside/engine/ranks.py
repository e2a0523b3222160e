"""Decides which ranks of an engine are real, and forks a process for each.

A *replica* is one data-parallel rank: an engine core, with its own tensor- and pipeline-parallel workers.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from vllm_harness.gpu import installed
from vllm_harness.gpu.errors import Unsupported
from vllm_harness.gpu.ranks.world import FORKED
from vllm_harness.inside.errors import Deadlock

_MOST_IN_REPLICAS = 8  # each is a process with a model of its own


@dataclass(frozen=True)
class Ranks:
    """With values every rank is real. Otherwise one of each pipeline stage stands for the rest of it.

    The replicas of a dense model share nothing, so one stands for all. Those of a model with experts meet in
    every step, so serving takes two even without values: the second stands for all but the first.
    """

    size: int  # of one replica
    first_core: int  # a replica's engine core shares a process with the first rank of its last stage
    step: int  # from one real rank to the next
    replicas: int  # that meet in each step
    real_replicas: int

    @classmethod
    def of(cls, config: Any, *, serves: bool) -> Self:
        parallel, gpu = config.parallel_config, installed()
        size, stage = parallel.world_size, parallel.world_size // parallel.pipeline_parallel_size
        if size > 1 and gpu is None:
            raise Unsupported("a case with several ranks runs only on the software GPU")
        replicas = parallel.data_parallel_size if gpu and serves and config.model_config.is_moe else 1
        if not (gpu and gpu.computes_values):
            return cls(size, size - stage, stage, replicas, min(replicas, 2))
        if replicas > 1 and replicas * size > _MOST_IN_REPLICAS:
            raise Unsupported(f"the run stage takes data parallelism over up to {_MOST_IN_REPLICAS} GPUs")
        return cls(size, size - stage, 1, replicas, replicas)

    def stand_in_for(self, rank: int) -> int:
        replica, within = divmod(rank, self.size)
        return min(replica, self.real_replicas - 1) * self.size + within // self.step * self.step

    @property
    def cores(self) -> list[int]:
        """The ranks that have an engine core, by replica."""
        return list(range(self.first_core, self.replicas * self.size, self.size))

    @property
    def own_replica(self) -> int:
        return FORKED.rank // self.size

    @property
    def own_workers(self) -> range:
        """The ranks of this process's replica."""
        return range(self.own_replica * self.size, (self.own_replica + 1) * self.size)

    @contextlib.contextmanager
    def forked(self, judge: Callable[[BaseException], object]) -> Iterator[None]:
        """Run the block on each real rank. Only this process leaves it; the others tell it of any error."""
        real = range(0, self.real_replicas * self.size, self.step)
        FORKED.fork(real, self.first_core, self.stand_in_for, lambda: judge(Deadlock()))
        if FORKED.rank == self.first_core:
            yield
            return
        try:
            yield
        except BaseException as error:
            if not FORKED.failure:
                FORKED.fail(judge(error))
        finally:
            os._exit(0)
