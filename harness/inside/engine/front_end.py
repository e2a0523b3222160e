"""vLLM's own front end, on an engine core that is already running in this process."""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from vllm_harness.gpu.log import Log
from vllm_harness.gpu.patching import replace, returning
from vllm_harness.gpu.ranks.world import FORKED
from vllm_harness.inside.engine.replicas import Replicas
from vllm_harness.inside.engine.step_counts import count_steps, scheduled, wait_for_grammars
from vllm_harness.inside.errors import Runaway, Stalled
from vllm_harness.inside.gpu_logs import take_logs
from vllm_harness.inside.stalls import why_nothing_runs

_T = TypeVar("_T")
_IDLE_STEPS = 50  # in which nothing is scheduled or returned, after which the engine has stalled
_OVERRUN = 32  # tokens past the longest answer asked for, after which we do not wait for the end
_PAUSE_SECONDS = 0.005  # times the number of such steps so far


class FrontEnd:
    def __init__(self, core: Any, other_cores: Sequence[int] = (), *, is_offline: bool = False) -> None:
        """`other_cores` are the ranks that run the engine cores of the other data-parallel ranks.

        `is_offline` stands for the LLM class, which can be told to keep the core in its own process.
        """
        from vllm import envs
        from vllm.v1.engine.core_client import EngineCoreClient, InprocClient
        from vllm.v1.engine.llm_engine import LLMEngine

        self.seen: collections.Counter[str] = collections.Counter()
        self._replicas = Replicas(core, other_cores, self.seen) if other_cores else None
        if not self._replicas:
            count_steps(core.scheduler, self.seen)
        client = InprocClient.__new__(InprocClient)
        client.engine_core = self._replicas or core
        if not is_offline or envs.VLLM_ENABLE_V1_MULTIPROCESSING:
            client.add_request = functools.partial(_send, client.add_request)
        replace(EngineCoreClient, "make_client", staticmethod(returning(client)))
        # As far as the front end knows, the core is in another process, as it is under `vllm serve`.
        self.llm = LLMEngine(
            core.vllm_config, type(core.model_executor), log_stats=False, multiprocess_mode=True
        )
        self.core, self.config = core, core.vllm_config
        self.sent: collections.Counter[str] = collections.Counter()  # by the kind of request
        self.finished: collections.Counter[str] = collections.Counter()
        self.refused: list[str] = []  # why, where that lies in the command or the model
        self._kinds: dict[str, str] = {}
        self._ended: set[str] = set()
        self._idle = self._most_tokens = 0

    def add(self, kind: str, prompt: dict[str, Any], params: Any, **more: Any) -> str:
        """Render a prompt as the server does, send it, and return the request's name."""
        from vllm.renderers.inputs.preprocess import parse_model_prompt

        (rendered,) = self.llm.renderer.render_cmpl([parse_model_prompt(self.config.model_config, prompt)])
        self.llm.add_request(name := f"request-{len(self._kinds)}", rendered, params, **more)
        self._kinds[name] = kind
        self._most_tokens = max(self._most_tokens, getattr(params, "max_tokens", 0))
        self.sent[kind] += 1
        return name

    def abort(self, name: str) -> None:
        self.llm.abort_request([name])
        self.sent[self._kinds[name]] -= name not in self._ended

    def step(self) -> list[Any]:
        wait_for_grammars(self.core.scheduler)
        if self._idle >= _IDLE_STEPS:
            raise Stalled(type(self.core.scheduler).schedule, why_nothing_runs(self.llm.step))
        lengths = (request.num_output_tokens for request in self.core.scheduler.requests.values())
        if max(lengths, default=0) > self._most_tokens + _OVERRUN:
            raise Runaway(type(self.core.scheduler).update_from_output)
        if self.core.scheduler.connector:  # its threads may be why nothing ran
            time.sleep(self._idle * _PAUSE_SECONDS)
        before = scheduled(self.seen)
        outputs: list[Any] = self.llm.step()
        while self._replicas and self._replicas.unread:
            outputs += self.llm.step()
        self._idle = 0 if scheduled(self.seen) > before else self._idle + 1
        self._ended.update(output.request_id for output in outputs if output.finished)
        self.finished.update(
            self._kinds[output.request_id]
            for output in outputs
            if output.finished and output.request_id in self._kinds and not _has_failed(output)
        )
        return outputs

    def settle(self) -> None:
        """Step an engine that has no request, as its busy loop does, until a connector's transfers end."""
        for count in range(_IDLE_STEPS):
            if not any(self.on_each_core(lambda core: core.scheduler.has_requests())):
                return
            time.sleep(count * _PAUSE_SECONDS)
            self.llm.step()

    def on_each_core(self, job: Callable[[Any], _T]) -> list[_T]:
        """Return what `job` gives for the engine core of each real data-parallel rank."""
        return self._replicas.each(lambda replica: job(replica.core)) if self._replicas else [job(self.core)]

    def merge_logs_of_other_ranks(self, into: Log) -> None:
        for logs in self.on_each_core(functools.partial(take_logs, keeper=FORKED.rank)):
            for log in logs:
                into.merge(log)

    def finish(self) -> Iterator[Any]:
        """The last output of each request."""
        while self.llm.has_unfinished_requests():
            yield from (output for output in self.step() if output.finished)


def _send(add_request: Callable[[Any], None], request: Any) -> None:
    """Encode the sampling parameters as the socket does, since decoding them derives some fields anew."""
    from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

    if (params := request.sampling_params) is not None:
        request.sampling_params = MsgpackDecoder(type(params)).decode(MsgpackEncoder().encode(params))
    add_request(request)


def _has_failed(output: Any) -> bool:
    """The engine ends a request that it cannot serve with no token, and says why."""
    completions = output.outputs if isinstance(output.outputs, list) else ()
    return any(item.finish_reason in ("error", "abort") or not item.token_ids for item in completions)
