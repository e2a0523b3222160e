"""Data parallelism with real ranks: each replica runs vLLM's own busy loop, one turn at a time.

That loop decides when a rank with no work runs a dummy batch, and when all of them stop. We stand in for
the sockets, for the coordinator that wakes the ranks, and for the load balancer.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn, TypeVar

from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.patching import replace, returning
from vllm_harness.gpu.ranks.fake_groups import StatelessGroup
from vllm_harness.gpu.ranks.world import FORKED
from vllm_harness.inside.engine.step_counts import count_steps, scheduled, wait_for_grammars
from vllm_harness.inside.errors import Stalled

_T = TypeVar("_T")
_MOST_TURNS = 200  # for a call such as `sleep`, which ends only once the ranks have agreed


def do_without_sockets(process: Any, cores: Sequence[int]) -> None:
    """Let this subclass of EngineCoreProc start with nothing to connect to."""
    from vllm.config import ParallelConfig
    from vllm.v1.engine.utils import EngineZmqAddresses

    def say_ready(*args: Any) -> None:
        next(item for item in args if isinstance(item, threading.Event)).set()

    def join_the_others(_parallel: Any, return_store: bool = False) -> Any:
        return (StatelessGroup(cores), None) if return_store else StatelessGroup(cores)

    addresses = EngineZmqAddresses([], [], coordinator_input="none", coordinator_output="none")
    replace(process, "_perform_handshakes", returning(contextlib.nullcontext(addresses)))
    replace(process, "process_input_sockets", say_ready)
    replace(process, "process_output_sockets", returning())
    replace(ParallelConfig, "stateless_init_dp_group", join_the_others)


class _TurnIsOver(BaseException):
    pass


class Replica:
    """The engine core of this process."""

    def __init__(self, core: Any) -> None:
        self.core, self._seen = core, Counter[str]()
        self._read_input, self._result = core._process_input_queue, Future[Any]()
        core.process_input_queue_block = False
        count_steps(core.scheduler, self._seen)

    def follow(self, leader: int) -> NoReturn:
        """Do whatever the process with the front end asks."""
        import cloudpickle  # vLLM brings it

        while True:
            job = cloudpickle.loads(FORKED.receive(leader, "job", in_collective=False))
            FORKED.send(leader, "done", job(self))

    def take(self, request: Any, owner: int) -> None:
        """The owner gets the request. The others are woken for it, as by the coordinator."""
        from vllm.v1.engine import EngineCoreRequestType as Type

        core = self.core
        if core.engine_index == owner:
            request.current_wave = core.current_wave
            core._handle_client_request(Type.ADD, core.preprocess_add_request(request))
        core._handle_client_request(Type.START_DP_WAVE, (core.current_wave, None))

    def turn(self) -> tuple[list[Any], Counter[str]]:
        """Go once round the busy loop. Return its outputs for requests, and what was scheduled."""

        def end() -> None:
            raise _TurnIsOver

        @passes_on
        def begin() -> None:
            self.core._process_input_queue = end
            self._read_input()

        wait_for_grammars(self.core.scheduler)
        self._seen.clear()
        self.core._process_input_queue = begin
        with contextlib.suppress(_TurnIsOver):
            self.core.run_busy_loop()
        queue = self.core.output_queue
        sent = [queue.get()[1] for _ in range(queue.qsize())]
        return [item for item in sent if item.outputs], self._seen

    @passes_on
    def call(self, name: str, args: Any, kwargs: Any) -> None:
        self._result = getattr(self.core, name)(*args, **kwargs)

    def is_waiting(self) -> bool:
        return isinstance(self._result, Future) and not self._result.done()

    def result(self) -> Any:
        return self._result.result() if isinstance(self._result, Future) else self._result


class Replicas:
    """Every replica, in the shape of the one engine core that vLLM's in-process client expects."""

    def __init__(self, core: Any, others: Sequence[int], seen: Counter[str]) -> None:
        self._own, self._others, self._seen = Replica(core), others, seen
        self._owners: dict[int, int] = {}
        self.unread: collections.deque[Any] = collections.deque()  # the client takes one output at a time

    def each(self, job: Callable[[Replica], _T]) -> list[_T]:
        """Run `job` on all at once, since it may have collectives."""
        import cloudpickle

        for rank in self._others:
            FORKED.send(rank, "job", cloudpickle.dumps(job))
        return [job(self._own), *(FORKED.receive(rank, "done", in_collective=False) for rank in self._others)]

    def preprocess_add_request(self, request: Any) -> tuple[Any, int]:
        return request, 0

    def add_request(self, request: Any, _wave: int) -> None:
        """Prompts go to each replica in turn. Those that start alike go to the same, for its prefix cache."""
        first, count = (request.prompt_token_ids or [0])[0], len(self._others) + 1
        owner = self._owners.setdefault(first, len(self._owners) % count)
        self.each(functools.partial(Replica.take, request=request, owner=owner))

    def step_fn(self) -> tuple[dict[int, Any], bool]:
        if not self.unread:
            self._turn()
        return {0: self.unread.popleft()} if self.unread else {}, True

    def post_step(self, *_: Any, **__: Any) -> None:
        """Each replica's loop has done that."""

    def _turn(self) -> None:
        turns = self.each(Replica.turn)
        for outputs, seen in turns:
            self.unread += outputs
            self._seen.update(seen)
        busy = sum(bool(scheduled(seen)) for _, seen in turns)
        self._seen["steps with an idle data-parallel rank"] += 0 < busy < len(turns)
        self._seen["steps with several data-parallel ranks at work"] += busy > 1

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Any other method is called on every replica, and gives the first one's result."""

        @passes_on
        def call_on_each(*args: Any, **kwargs: Any) -> Any:
            self.each(functools.partial(Replica.call, name=name, args=args, kwargs=kwargs))
            for _ in range(_MOST_TURNS):
                if not any(self.each(Replica.is_waiting)):
                    return self.each(Replica.result)[0]
                self._turn()
            raise Stalled(getattr(type(self._own.core), name), f"the data-parallel ranks never finish {name}")

        return call_on_each
