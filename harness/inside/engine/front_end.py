"""vLLM's own front end, on an engine core that is already running in this process."""

from __future__ import annotations

import collections
import concurrent.futures
from collections.abc import Iterator
from typing import Any

from vllm_harness.gpu.errors import passes_on
from vllm_harness.gpu.patching import replace, returning
from vllm_harness.inside.errors import Stalled
from vllm_harness.inside.stalls import why_nothing_runs

_IDLE_STEPS = 50  # in which nothing is scheduled or returned, after which the engine has stalled


class FrontEnd:
    def __init__(self, core: Any) -> None:
        from vllm.v1.engine.core_client import EngineCoreClient, InprocClient
        from vllm.v1.engine.llm_engine import LLMEngine

        client = InprocClient.__new__(InprocClient)
        client.engine_core = core
        replace(EngineCoreClient, "make_client", staticmethod(returning(client)))
        # As far as the front end knows, the core is in another process, as it is under `vllm serve`.
        self.llm = LLMEngine(
            core.vllm_config, type(core.model_executor), log_stats=False, multiprocess_mode=True
        )
        self.core, self.config = core, core.vllm_config
        self.seen: collections.Counter[str] = collections.Counter()
        self.sent: collections.Counter[str] = collections.Counter()  # by the kind of request
        self.finished: collections.Counter[str] = collections.Counter()
        self.refused: list[str] = []  # why, where that lies in the command or the model
        self._kinds: dict[str, str] = {}
        self._ended: set[str] = set()
        self._idle = 0
        self._count_scheduling(core.scheduler)

    def add(self, kind: str, prompt: dict[str, Any], params: Any, **more: Any) -> str:
        """Render a prompt as the server does, send it, and return the request's name."""
        from vllm.renderers.inputs.preprocess import parse_model_prompt

        (rendered,) = self.llm.renderer.render_cmpl([parse_model_prompt(self.config.model_config, prompt)])
        self.llm.add_request(name := str(len(self._kinds)), rendered, params, **more)
        self._kinds[name] = kind
        self.sent[kind] += 1
        return name

    def abort(self, name: str) -> None:
        self.llm.abort_request([name])
        self.sent[self._kinds[name]] -= name not in self._ended

    def step(self) -> list[Any]:
        self._idle += 1
        self._wait_for_grammars()
        if self._idle > _IDLE_STEPS:
            raise Stalled(type(self.core.scheduler).schedule, why_nothing_runs(self.llm.step))
        outputs: list[Any] = self.llm.step()
        self._ended.update(output.request_id for output in outputs if output.finished)
        self.finished.update(
            self._kinds[output.request_id]
            for output in outputs
            if output.finished and output.request_id in self._kinds and not _has_failed(output)
        )
        return outputs

    def _wait_for_grammars(self) -> None:
        """They are compiled in threads. Otherwise a step's batch would depend on the machine's load."""
        for request in self.core.scheduler.requests.values():
            pending = (
                vars(request.structured_output_request).values() if request.structured_output_request else ()
            )
            concurrent.futures.wait([item for item in pending if isinstance(item, concurrent.futures.Future)])

    def finish(self) -> Iterator[Any]:
        """The last output of each request."""
        while self.llm.has_unfinished_requests():
            yield from (output for output in self.step() if output.finished)

    def _count_scheduling(self, scheduler: Any) -> None:
        """What the requests really met, as against what they hoped to."""
        schedule, update = scheduler.schedule, scheduler.update_from_output

        @passes_on
        def schedule_and_watch(*args: Any, **kwargs: Any) -> Any:
            self._count_step(scheduler, step := schedule(*args, **kwargs))
            return step

        @passes_on
        def update_and_watch(step: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
            self._count_drafts(step, output)
            return update(step, output, *args, **kwargs)

        scheduler.schedule, scheduler.update_from_output = schedule_and_watch, update_and_watch

    def _count_step(self, scheduler: Any, step: Any) -> None:
        counts = [(scheduler.requests[name], count) for name, count in step.num_scheduled_tokens.items()]
        prefills = [
            item for item, count in counts if item.num_computed_tokens - count < item.num_prompt_tokens
        ]
        self._idle = 0 if counts else self._idle
        self.seen.update(
            {
                "prefills": len(prefills),
                "prefill chunks": sum(item.num_computed_tokens < item.num_prompt_tokens for item in prefills),
                "decodes": len(counts) - len(prefills),
                "mixed batches": int(0 < len(prefills) < len(counts)),
                "prefix-cache hits": sum(new.num_computed_tokens > 0 for new in step.scheduled_new_reqs),
                "preemptions": len(step.preempted_req_ids or ()),
                "images": len(step.scheduled_encoder_inputs),
                "requests with an adapter": sum(bool(new.lora_request) for new in step.scheduled_new_reqs),
            }
        )

    def _count_drafts(self, step: Any, output: Any) -> None:
        sampled = dict(zip(output.req_ids, output.sampled_token_ids or (), strict=False))
        for name, drafts in step.scheduled_spec_decode_tokens.items():
            if tokens := len(sampled.get(name, ())):
                self.seen.update({"drafts accepted": tokens - 1, "drafts rejected": len(drafts) + 1 - tokens})


def _has_failed(output: Any) -> bool:
    """The engine ends a request that it cannot serve with no token, and says why."""
    completions = output.outputs if isinstance(output.outputs, list) else ()
    return any(item.finish_reason in ("error", "abort") or not item.token_ids for item in completions)
