"""Builds engines and steps from choices, whether Hypothesis makes them or a seeded generator does."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar, get_args

from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.scheduler.actions import (
    FIRST_TOKEN,
    LARGEST_IMAGE,
    Abort,
    Action,
    Add,
    Reset,
    Run,
    Step,
    Transfer,
)
from vllm_harness.strategies.scheduler.case import Drafter, Layer, LayerKind, Trace

T = TypeVar("T")

LAYOUTS: tuple[tuple[LayerKind, ...], ...] = (
    ("full",),
    ("sliding",),
    ("chunked",),
    ("mamba",),
    ("full", "sliding"),
    ("full", "chunked"),
    ("full", "mamba"),
    ("sliding", "sliding"),
    ("full", "sliding", "sliding"),
    ("full", "mamba", "mamba"),
    ("full", "sliding", "mamba"),
)
_TEXTS = (FIRST_TOKEN, FIRST_TOKEN, 300, 500)


class Choose(Protocol):
    """The simplest choice comes first."""

    def __call__(self, choices: Sequence[T], /) -> T: ...


def _one_in(count: int, choose: Choose) -> bool:
    return choose(range(count)) == count - 1


def build_engine(choose: Choose, layouts: Sequence[Sequence[LayerKind]] = LAYOUTS) -> Trace:
    """A trace with no steps."""
    block, kinds = choose((4, 4, 8)), choose(layouts)
    layers = _layers(choose, kinds, block)
    max_len = choose((6, 8, 12)) * block + choose((0, 0, 1, -1))
    drafter: Drafter = choose(get_args(Drafter)[1:]) if _one_in(3, choose) else ""
    drafts = choose((1, 2, 3, block)) if drafter else 1
    max_seqs = choose((4, 4, 2, 1, 6))
    budget = choose((max_len, 2 * max_len, 4 * block, 2 * block + 1, 2 * block, block, block - 1))
    images = "mamba" not in kinds and _one_in(4, choose)
    engine = Trace(
        layers=layers,
        block_size=block,
        max_len=max_len,
        budget=max(budget, max_seqs * (drafts + 1) if drafter else max_seqs),
        max_seqs=max_seqs,
        spare=choose((0, 0, 1, 2, 4, 8, 24)),
        prefix_caching=not _one_in(6, choose),
        async_scheduling=not _one_in(4, choose),  # vLLM's default
        drafter=drafter,
        drafts=drafts,
        adapters=choose((1, 2)) if _one_in(4, choose) else 0,
        images=images,
        connector=choose(("consumer", "both")) if _one_in(3, choose) else "",
        context_ranks=2 if set(kinds) - {"mamba"} == {"full"} and not images and _one_in(4, choose) else 1,
    )
    if set(kinds) == {"mamba"}:  # its profile takes no adapters
        engine = engine.replace(adapters=0)
    return engine.replace(options=_options(choose, engine))


def _layers(choose: Choose, kinds: Sequence[LayerKind], block: int) -> tuple[Layer, ...]:
    spans = {
        "full": (0,),
        "sliding": (block, 2 * block, block + 1, block + 2, block - 1, 3 * block),
        "chunked": (2 * block, 4 * block),
        "mamba": (choose((0, 0, 2, block)),),
    }
    layers = [Layer(kind, choose(spans[kind])) for kind in kinds]
    if len(layers) > 1 and _one_in(12 if "chunked" in kinds else 3, choose):
        at = choose([at for at, kind in enumerate(kinds) if kind != "mamba"] or [0])
        layers[at] = dataclasses.replace(layers[at], scale=1 if kinds[at] == "mamba" else 2)
    return tuple(layers)


def _options(choose: Choose, engine: Trace) -> Options:
    block, caching = engine.block_size, engine.prefix_caching
    is_sparse = caching and (engine.has("mamba") or engine.has("sliding"))
    is_fine = caching and engine.has("mamba") and engine.has("full") and not engine.has("sliding")
    whole_prompts = engine.budget >= engine.max_len and not engine.has("mamba")
    has_attention = any(layer.kind != "mamba" for layer in engine.layers)
    events: Options = {"enable_kv_cache_events": True, "publisher": "null"}
    # Whether it applies, how rare it is then, and its values.
    offers: list[tuple[bool, int, str, Sequence[Any]]] = [
        (True, 3, "scheduling-policy", ["priority"]),
        (
            has_attention,
            16 if engine.drafter and not engine.async_scheduling else 5,
            "pipeline-parallel-size",
            [2],
        ),
        (True, 5, "long-prefill-token-threshold", [block, block + 1, 2 * block]),
        (True, 4, "scheduler-reserve-full-isl", [False]),
        (True, 10, "watermark", [0.2]),
        (True, 12, "prefill-schedule-interval", [2]),
        (True, 12, "max-num-active-seqs", [max(1, engine.max_seqs - 1)]),
        (True, 10, "enable-logging-iteration-details", [True]),
        (True, 12, "kv-cache-metrics", [True]),
        (caching, 5, "kv-events-config", [events]),
        (caching, 12, "cache-aware-admission-window", [4]),
        (whole_prompts, 4, "enable-chunked-prefill", [False]),
        (engine.async_scheduling, 6, "async-scheduling-depth", [3]),
        (len(engine.layers) > 1 and not engine.has("mamba"), 10, "disable-hybrid-kv-cache-manager", [True]),
        (is_sparse, 3, "prefix-cache-retention-interval", ["None", 4 * block]),
        (is_fine, 2, "prefix-match-unit", [2, block // 2]),
        (engine.images and engine.budget >= LARGEST_IMAGE, 3, "disable-chunked-mm-input", [True]),
        (bool(engine.connector), 2, "kv-transfer-config.kv_load_failure_policy", ["recompute"]),
        (bool(engine.connector), 8, "max-num-inflight-kv-loads", [1]),
        (bool(engine.connector), 8, "max-async-kv-loads-per-step", [1]),
    ]
    options = {
        name: choose(values) for fits, rarity, name, values in offers if fits and _one_in(rarity, choose)
    }
    if "prefix-match-unit" in options and _one_in(2, choose):
        options["enable-mamba-shared-prefix-checkpoint"] = True
    if "pipeline-parallel-size" in options and _one_in(3, choose):
        options["pp-microbatch-min-tokens"] = block
    return options


def build_add(choose: Choose, engine: Trace, earlier: Sequence[Add]) -> Add:
    prompt = _prompt(choose, engine, earlier)
    length, block = sum(run.length for run in prompt), engine.block_size
    max_tokens = choose((1, 2, 3, block + 1, 2 * block, 3 * block + 1, engine.max_len))
    extras: dict[str, Any] = {}
    if _one_in(4, choose):
        extras[choose(("stop_after", "eos_after"))] = choose(range(1, max_tokens + 1))
    if engine.options.get("scheduling-policy"):
        extras["priority"] = choose(range(3))
    if engine.adapters:
        extras["adapter"] = choose(range(engine.adapters + 2))
    if engine.connector and _one_in(2, choose):
        extras["remote"] = choose((length, length, block, 2 * block, 4 * block))
        extras["load"] = choose(("async", "async", "sync", "slow-lookup"))
        extras["fails_at"] = choose((0, 0, 1, 2, 3)) if extras["load"] != "sync" else 0
    elif _one_in(12, choose):
        extras |= {"turns": choose((1, 2)), "waits": _one_in(2, choose)}
    sends = engine.connector == "both" and "turns" not in extras and _one_in(3, choose)
    salt = choose((1, 2)) if _one_in(6, choose) else 0
    return Add(
        len(earlier), prompt, max_tokens, salt=salt, uncached=_one_in(16, choose), sends=sends, **extras
    )


def _prompt(choose: Choose, engine: Trace, earlier: Sequence[Add]) -> tuple[Run, ...]:
    """Often the start of an earlier conversation, and then something else."""
    runs: list[Run] = []
    if earlier and not _one_in(3, choose):
        other = choose(earlier)
        *head, last = other.prompt
        answer = Run(other.max_tokens, last.tokens()[-1] + 1)
        shared = choose((other.length, other.length + other.max_tokens, _length(choose, engine)))
        runs = _cut([*head, last, answer], shared)
        if engine.images and _one_in(3, choose):  # the same placeholders, for other pictures
            runs = [dataclasses.replace(run, image=run.image % 3 + 1) if run.image else run for run in runs]
    for _ in range(choose((0, 1, 1, 2) if runs else (1, 1, 2, 3))):
        if engine.images and _one_in(2, choose):
            runs.append(Run(choose((3, engine.block_size, 9, LARGEST_IMAGE)), image=choose((1, 2, 3))))
        else:
            runs.append(Run(_length(choose, engine), choose(_TEXTS)))
    return tuple(_cut(runs, engine.max_len - 1))


def _length(choose: Choose, engine: Trace) -> int:
    block = engine.block_size
    edge = choose((block, block, block, 2 * block, 2 * block, 3 * block, engine.budget, 2))
    return max(1, edge + choose((0, 0, 1, -1, 2)))


def _cut(runs: Sequence[Run], length: int) -> list[Run]:
    kept: list[Run] = []
    for run in runs:
        if (size := min(run.length, length)) <= 0:
            break
        length -= size
        if kept and not (run.image or kept[-1].image) and kept[-1].first + kept[-1].length == run.first:
            kept[-1] = Run(kept[-1].length + size, kept[-1].first)
        else:
            kept.append(dataclasses.replace(run, length=size))
    return kept


def build_step(choose: Choose, engine: Trace) -> Step:
    times = choose((1, 1, 1, 2, 3, 5, 9))
    if not engine.drafter:
        return Step(times)
    withheld = choose(range(engine.drafts + 1)) if engine.drafter == "ngram" else 0
    return Step(times, choose(range(engine.drafts + 1)), withheld)


def build_abort(choose: Choose, earlier: Sequence[Add]) -> Abort:
    return Abort(choose(earlier[:-5:-1]).request, _one_in(2, choose))


def build_reset(choose: Choose) -> Reset:
    return Reset(_one_in(2, choose), _one_in(2, choose))


def build_transfer(choose: Choose) -> Transfer:
    return Transfer(choose((0, 0, 1, 2)))


def build_trace(choose: Choose, engine: Trace, most_steps: int = 30) -> Trace:
    requests = [build_add(choose, engine, ())]
    steps: list[Action] = [requests[0]]
    kinds = [Step] * 8 + [Add] * 7 + [Abort] * 2 + [Reset] + [Transfer] * (4 if engine.connector else 0)
    for _ in range(choose(range(most_steps))):
        kind = choose(kinds)
        if kind is Add:
            requests.append(build_add(choose, engine, requests))
            steps.append(requests[-1])
        elif kind is Step:
            steps.append(build_step(choose, engine))
        elif kind is Abort:
            steps.append(build_abort(choose, requests))
        else:
            steps.append(build_reset(choose) if kind is Reset else build_transfer(choose))
    return engine.replace(steps=tuple(steps))
