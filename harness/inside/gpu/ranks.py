"""The ranks of a parallel engine. Some are real processes; each of the others does as one of those."""

from __future__ import annotations

import collections
import ctypes
import itertools
import os
import pickle
import queue
import signal
import threading
from collections.abc import Callable, Hashable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

_FAILURE = "failure"
_SET_PARENT_DEATH_SIGNAL = 1


class RankFailed(BaseException):
    """Another rank has ended in an error. Its argument is what that rank made of it."""


class World:
    def __init__(self) -> None:
        self.rank = 0
        self.stand_in_for: Callable[[int], int] = lambda rank: self.rank
        self._peers: dict[int, Connection] = {}
        self._inbox: dict[tuple[int, Hashable], collections.deque[Any]] = collections.defaultdict(
            collections.deque
        )
        self._outbox: dict[int, queue.SimpleQueue[bytes]] = {}

    def fork(self, ranks: Sequence[int], own: int, stand_in_for: Callable[[int], int]) -> None:
        """It returns in a process for each of `ranks`; in this one, as `own`."""
        ends = {}
        for pair in itertools.combinations(ranks, 2):
            ends[pair], ends[pair[::-1]] = Pipe()
        self.rank, self.stand_in_for = own, stand_in_for
        for rank in ranks:
            if rank != own and os.fork() == 0:
                self.rank = rank
                ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
                break
        for (here, there), end in ends.items():
            if here == self.rank:
                self._peers[there], self._outbox[there] = end, queue.SimpleQueue()
                threading.Thread(target=self._deliver, args=(there,), daemon=True).start()
            else:
                end.close()

    @property
    def peers(self) -> list[int]:
        return list(self._peers)

    def send(self, rank: int, tag: Hashable, message: object) -> None:
        """It never waits, as a launch on a stream would not."""
        if (peer := self.stand_in_for(rank)) != self.rank:
            self._outbox[peer].put(pickle.dumps((tag, message)))

    def receive(self, rank: int, tag: Hashable) -> Any:
        """None from a rank that this process stands in for."""
        if (peer := self.stand_in_for(rank)) == self.rank:
            return None
        while not self._inbox[peer, tag]:
            ready = wait(list(self._peers.values()))
            for sender in (sender for sender, end in self._peers.items() if end in ready):
                try:
                    kind, message = pickle.loads(self._peers[sender].recv_bytes())
                except EOFError:
                    raise RankFailed(None) from None
                if kind == _FAILURE:
                    raise RankFailed(message)
                self._inbox[sender, kind].append(message)
        return self._inbox[peer, tag].popleft()

    def gather(self, members: Sequence[int], own: Any) -> list[Any]:
        """What each member gives."""
        others = sorted(set(map(self.stand_in_for, members)) - {self.rank})
        for peer in others:
            self.send(peer, len(members), own)
        given = {peer: self.receive(peer, len(members)) for peer in others} | {self.rank: own}
        return [given[self.stand_in_for(member)] for member in members]

    def are_real(self, members: Sequence[int]) -> bool:
        return len(set(map(self.stand_in_for, members))) == len(members)

    def fail(self, rank: int, report: object) -> None:
        self.send(rank, _FAILURE, report)

    def _deliver(self, peer: int) -> None:
        while True:
            self._peers[peer].send_bytes(self._outbox[peer].get())


WORLD = World()
