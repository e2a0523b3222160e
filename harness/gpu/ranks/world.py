"""The ranks of a parallel engine, and the messages between them."""

from __future__ import annotations

import collections
import contextlib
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
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from vllm_harness.gpu.errors import RankFailed
from vllm_harness.gpu.ranks.waits import Waits

_FAILURE = "failure"
_SET_PARENT_DEATH_SIGNAL = 1
_POLL_SECONDS = 0.0002
_DEADLOCK_SECONDS = 2  # between two looks at whether the ranks still move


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

    def gather(self, members: Sequence[int], own: Any, channel: str = "") -> list[Any]:
        """Return what each member gives. Calls on different channels never meet."""
        others, tag = sorted(set(map(self.stand_in_for, members)) - {self.rank}), f"{channel}{len(members)}"
        for peer in others:
            self.send(peer, tag, own)
        given = {peer: self.receive(peer, tag) for peer in others} | {self.rank: own}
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
        self._arrival = threading.Condition()
        self.failure: RankFailed | None = None  # kept, since C code that called us cannot hand it on

    def fork(
        self,
        ranks: Sequence[int],
        own: int,
        stand_in_for: Callable[[int], int],
        describe_deadlock: Callable[[], object] = str,
    ) -> None:
        """Return in a process for each of `ranks`. This process becomes `own`, which hears of failures."""
        self._leader, self._waits, self._describe_deadlock = own, Waits(ranks), describe_deadlock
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
                for work in (self._deliver, self._collect):
                    threading.Thread(target=work, args=(there,), daemon=True).start()
            else:
                end.close()

    @property
    def peers(self) -> list[int]:
        return list(self._peers)

    def send(self, rank: int, tag: Hashable, message: object) -> None:
        if (peer := self.stand_in_for(rank)) != self.rank:
            with self._arrival:
                self._waits.note_sent(self.rank)
            self._outbox[peer].put(pickle.dumps(((tag, _in_background()), message)))

    def receive(self, rank: int, tag: Hashable, *, in_collective: bool = True) -> Any:
        """If every rank waits and nothing is on its way, one that is `in_collective` reports a deadlock."""
        if (peer := self.stand_in_for(rank)) == self.rank:
            return None
        inbox, background = self._inbox[peer, (tag, _in_background())], _in_background()
        waiting = contextlib.nullcontext() if background else self._waits.waiting(self.rank, in_collective)
        with self._arrival, waiting:
            while not self._arrival.wait_for(lambda: inbox or self.failure, _DEADLOCK_SECONDS):
                if not background and self._waits.is_first_in_a_deadlock(self.rank):
                    self.fail(self._describe_deadlock())
        if self.failure and not inbox:
            raise self.failure
        return inbox.popleft()

    def fail(self, report: object) -> NoReturn:
        """Raise RankFailed in the process that forked the others. Any other waits for that to end."""
        if self.rank != self._leader:
            self.send(self._leader, _FAILURE, report)
            self.receive(self._leader, "nothing", in_collective=False)
        self.failure = RankFailed(report)
        raise self.failure

    def _collect(self, sender: int) -> None:
        is_open = True
        while is_open:
            try:
                address, message = pickle.loads(self._peers[sender].recv_bytes())
            except (EOFError, ConnectionError):
                address, message, is_open = (_FAILURE, False), None, False
            with self._arrival:
                if address[0] == _FAILURE:
                    self.failure = self.failure or RankFailed(message)
                self._waits.note_received(self.rank)
                self._inbox[sender, address].append(message)
                self._arrival.notify_all()

    def _deliver(self, peer: int) -> None:
        while True:
            self._peers[peer].send_bytes(self._outbox[peer].get())


def _in_background() -> bool:
    """A thread such as that of EPLB has collectives of its own, which must not meet the main thread's."""
    return threading.current_thread() is not threading.main_thread()


class Group(NamedTuple):
    world: World
    members: Sequence[int]
    channel: str = ""

    @property
    def own(self) -> int:
        """This rank's place among the members."""
        return self.members.index(self.world.rank)


FORKED = ForkedWorld()
