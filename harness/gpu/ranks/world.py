"""The ranks of a parallel engine, and the messages between them."""

from __future__ import annotations

import collections
import ctypes
import itertools
import os
import pickle
import queue
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NamedTuple

_FAILURE = "failure"
_SET_PARENT_DEATH_SIGNAL = 1
_POLL_SECONDS = 0.0002


class RankFailed(BaseException):
    """Another rank has ended in an error. Its argument is what that rank made of it."""


class World(ABC):
    """Carries messages between ranks."""

    def __init__(self, rank: int, stand_in_for: Callable[[int], int]) -> None:
        self.rank, self.stand_in_for = rank, stand_in_for

    @abstractmethod
    def send(self, rank: int, tag: Hashable, message: object) -> None:
        """Send without waiting, as a launch on a stream would."""

    @abstractmethod
    def receive(self, rank: int, tag: Hashable) -> Any:
        """Wait for the next message with this tag. Return None for a rank that this process stands in for."""

    def gather(self, members: Sequence[int], own: Any) -> list[Any]:
        """Return what each member gives."""
        others = sorted(set(map(self.stand_in_for, members)) - {self.rank})
        for peer in others:
            self.send(peer, len(members), own)
        given = {peer: self.receive(peer, len(members)) for peer in others} | {self.rank: own}
        return [given[self.stand_in_for(member)] for member in members]

    def are_real(self, members: Sequence[int]) -> bool:
        return len(set(map(self.stand_in_for, members))) == len(members)


class Mailboxes(World):
    """Ranks that something else has started. Each message is a file in a folder that they share."""

    def __init__(self, folder: Path, rank: int) -> None:
        super().__init__(rank, lambda rank: rank)
        self.folder = folder
        self._counts: collections.Counter[tuple[str, str]] = collections.Counter()
        folder.mkdir(parents=True, exist_ok=True)

    def _next(self, side: str, sender: int, receiver: int, tag: Hashable) -> Path:
        name = f"{sender}-{receiver}-{tag}"
        self._counts[side, name] += 1
        return self.folder / f"{name}-{self._counts[side, name]}"

    def send(self, rank: int, tag: Hashable, message: object) -> None:
        (partial := self.folder / f"from-{self.rank}").write_bytes(pickle.dumps(message))
        partial.rename(self._next("sent", self.rank, rank, tag))

    def receive(self, rank: int, tag: Hashable) -> Any:
        path = self._next("received", rank, self.rank, tag)
        while not path.exists():
            time.sleep(_POLL_SECONDS)
        message = pickle.loads(path.read_bytes())
        path.unlink()
        return message


class ForkedWorld(World):
    """Ranks that are forked from this process. Each rank that is not real does as one of those that are."""

    def __init__(self) -> None:
        super().__init__(0, lambda _: self.rank)
        self._peers: dict[int, Connection] = {}
        self._inbox: dict[tuple[int, Hashable], collections.deque[Any]] = collections.defaultdict(
            collections.deque
        )
        self._outbox: dict[int, queue.SimpleQueue[bytes]] = {}

    def fork(self, ranks: Sequence[int], own: int, stand_in_for: Callable[[int], int]) -> None:
        """Return in a process for each of `ranks`. This process becomes `own`."""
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
        if (peer := self.stand_in_for(rank)) != self.rank:
            self._outbox[peer].put(pickle.dumps((tag, message)))

    def receive(self, rank: int, tag: Hashable) -> Any:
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

    def fail(self, rank: int, report: object) -> None:
        self.send(rank, _FAILURE, report)

    def _deliver(self, peer: int) -> None:
        while True:
            self._peers[peer].send_bytes(self._outbox[peer].get())


class Group(NamedTuple):
    world: World
    members: Sequence[int]

    @property
    def own(self) -> int:
        """This rank's place among the members."""
        return self.members.index(self.world.rank)


FORKED = ForkedWorld()
