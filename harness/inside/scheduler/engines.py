"""Starts vLLM's engine core for a trace, from a real config and with the smallest pool that it accepts."""

from __future__ import annotations

import copy
import functools
import json
from typing import Any

from vllm.v1.engine import core

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.gpu.patching import replace, returning
from vllm_harness.inside.engine.config_stage import ServeCommand
from vllm_harness.inside.scheduler.executor import CacheAccepted, ShadowExecutor
from vllm_harness.records.facts.scheduler import OPTION_MISSING
from vllm_harness.strategies.command_line import nested
from vllm_harness.strategies.scheduler.case import Trace

_CHANGED_BY_A_START = ("cache_config", "scheduler_config", "model_config", "parallel_config")
_MOST_BLOCKS = 1 << 14
_KEPT = 256


class Engines:
    def __init__(self) -> None:
        self._serve = ServeCommand()
        self.config = functools.lru_cache(_KEPT)(self._config)
        self._fewest = functools.lru_cache(_KEPT)(lambda key: _fewest_blocks(_read(key), self.config(key)))
        # Each is meant for a process that starts one engine: the first is slow, and the second lasts.
        replace(core, "freeze_gc_heap", returning())
        replace(core, "enable_envs_cache", returning())

    def start(self, trace: Trace) -> Any:
        key = engine_key(trace)
        return _core(trace, self.config(key), self._fewest(key) + trace.spare, only_asks=False)

    def _config(self, key: str) -> Any:
        trace = _read(key)
        for flag in nested(trace.options):
            if f"--{flag}" not in self._serve.parser._option_string_actions:
                raise Unsupported(f"{OPTION_MISSING}: --{flag}")
        return self._serve.engine_config(trace.engine())


def engine_key(trace: Trace) -> str:
    return trace.replace(steps=(), spare=0).key()


def _read(key: str) -> Trace:
    return Trace.from_json(json.loads(key))


def _fewest_blocks(trace: Trace, config: Any) -> int:
    refused, accepted = 0, 16
    while error := _refusal(trace, config, accepted):
        if accepted >= _MOST_BLOCKS:
            raise error
        refused, accepted = accepted, 4 * accepted
    while accepted - refused > 1:
        middle = (refused + accepted) // 2
        refused, accepted = (middle, accepted) if _refusal(trace, config, middle) else (refused, middle)
    return accepted


def _refusal(trace: Trace, config: Any, blocks: int) -> ValueError | None:
    try:
        _core(trace, config, blocks, only_asks=True)
    except CacheAccepted:
        return None
    except ValueError as error:
        return error
    raise Unsupported("the engine started without giving its workers a cache")


def _core(trace: Trace, config: Any, blocks: int, *, only_asks: bool) -> Any:
    config = copy.copy(config)
    for name in _CHANGED_BY_A_START:
        setattr(config, name, copy.copy(getattr(config, name)))
    config.cache_config.num_gpu_blocks_override = blocks
    executor = functools.partial(ShadowExecutor, trace=trace, only_asks=only_asks)
    return core.EngineCore(config, executor, not trace.options.get("disable-log-stats"))
