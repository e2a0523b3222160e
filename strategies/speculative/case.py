"""A case of the `run` stage: an engine on tiny models, and the requests that it serves."""

from __future__ import annotations

import dataclasses
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from vllm_harness.strategies.case import Case
from vllm_harness.strategies.code_options import code_loading_parts
from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.credentials import redacted
from vllm_harness.strategies.engine import requests as shared
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.gpus import DEFAULT_GPU, find_gpu
from vllm_harness.strategies.speculative.tiny_models import TARGET

METHOD = "speculative-config.method"
DRAFT_LENGTH = "speculative-config.num_speculative_tokens"
DRAFT_SAMPLING = "speculative-config.draft_sample_method"
DRAFT_SCHEDULE = "speculative-config.num_speculative_tokens_per_batch_size"
VERIFICATION = "speculative-config.rejection_sample_method"

# What a run has unless its options say otherwise. With every feature off, a shrunk case names those it needs.
PLAIN_OPTIONS: Options = {
    "dtype": "float32",
    "enforce-eager": True,
    "max-model-len": 96,
    "max-num-seqs": 8,
    "max-num-batched-tokens": 256,
    "block-size": 16,
    "num-gpu-blocks-override": 64,
    "enable-prefix-caching": False,
    "async-scheduling": False,
}
# vLLM then chooses as it does for users: FlashAttention, CUDA graphs and its compiled operators.
AS_SERVED: Options = {"dtype": "float16", "enforce-eager": False}


@dataclass(frozen=True)
class Request:
    """One whose drafts are scripted, and compared one by one. Those of `RunCase.sampled` run freely."""

    prompt: int = 1  # its length
    max_tokens: int = 2
    shared: int = 0  # the prompt starts with this many tokens of a text that all requests have in common
    arrival: int = 0  # the engine step before which it is added
    temperature: float = 0.0
    # How many drafts the target is made to accept in each round, in a cycle. Empty leaves the drafts alone.
    script: tuple[int, ...] = ()
    stop_at: int | None = None  # the token at this index of the greedy output is a stop token
    copies: int = 1  # each with a prompt and a seed of its own

    def __post_init__(self) -> None:
        if min(self.prompt, self.max_tokens, self.copies) < 1:
            raise ValueError("prompt, max_tokens and copies must be positive")
        if min(self.shared, self.arrival, self.temperature, self.stop_at or 0, *self.script) < 0:
            raise ValueError("shared, arrival, temperature, stop_at and script cannot be negative")
        if self.temperature and self.script:
            raise ValueError("only a greedy request can have a script")

    def simpler(self) -> Iterator[Request]:
        plain = Request()
        changes: list[tuple[str, Any]] = [
            (name, getattr(plain, name)) for name in ("script", "stop_at", "temperature", "shared", "arrival")
        ]
        # A crowd is costly to run, and is needed for its size alone: do not creep up on the least that fails.
        changes += [("copies", copies) for copies in sorted({1, self.copies // 2}) if copies]
        for name in ("max_tokens", "prompt", "arrival"):
            changes += [(name, value) for value in _smaller(getattr(self, name), getattr(plain, name))]
        for name, value in changes:
            if value != getattr(self, name):
                yield dataclasses.replace(self, **{name: value})
        if len(self.script) > 1:
            yield from (dataclasses.replace(self, script=(count,)) for count in dict.fromkeys(self.script))

    def describe(self) -> str:
        parts = [
            f"{self.prompt} prompt tokens",
            self.shared and f"{min(self.shared, self.prompt)} of them shared",
            f"{self.max_tokens} new",
            self.arrival and f"arriving at step {self.arrival}",
            self.temperature and f"temperature {self.temperature:g}",
            self.script and f"accepting {'/'.join(map(str, self.script))} drafts",
            self.stop_at is not None and f"stopping at token {self.stop_at}",
        ]
        text = ", ".join(str(part) for part in parts if part)
        return f"{self.copies} x ({text})" if self.copies > 1 else text


def _smaller(value: int, least: int) -> Iterator[int]:
    yield from (item for item in dict.fromkeys((least, value // 2, value - 1)) if least <= item < value)


@dataclass(frozen=True)
class RunCase(Case):
    """`options` are `vllm serve` flags, as in an EngineCase. `model` and `draft` are whole configs."""

    TYPE: ClassVar[str] = "run"
    SUITE: ClassVar[str] = "speculative"

    requests: tuple[Request, ...] = (Request(),)
    options: Options = field(default_factory=dict)
    model: Config = field(default_factory=TARGET.copy)
    draft: Config | None = None
    plugins: tuple[str, ...] = ()
    seed: int = 0  # of the prompts and the sampling; the weights are always the same
    against_plain: bool = False  # also serve the requests with no speculation, and compare
    gpu: str = DEFAULT_GPU
    sampled: tuple[shared.Request, ...] = ()  # served afterwards, with their features of sampling

    def __post_init__(self) -> None:
        for name in ("options", "model", "draft"):
            object.__setattr__(self, name, redacted(getattr(self, name)))
        object.__setattr__(self, "gpu", find_gpu(self.gpu).name)
        if not self.requests:
            raise ValueError("a run needs at least one request")

    @property
    def method(self) -> str:
        return str(self.options.get(METHOD, ""))

    @property
    def speculates(self) -> bool:
        return self.draft is not None or any(name.startswith("spec") for name in self.options)

    def engine_case(self) -> EngineCase:
        """The command that starts its engine."""
        draft, options = "draft" if self.draft else "", PLAIN_OPTIONS | self.options
        return EngineCase(
            "target",
            self.model,
            draft,
            self.draft or {},
            options,
            gpu=self.gpu,
            plugins=self.plugins,
            upto="run",
            requests=self.sampled,
        )

    def engine_key(self) -> str:
        """Equal for cases that one engine can serve. Its tokenizer depends on what `sampled` needs."""
        needs = bool(self.sampled), shared.have_features(self.sampled)
        return json.dumps([self.options, self.model, self.draft, self.plugins, needs], sort_keys=True)

    def without_speculation(self) -> Self:
        options = {name: value for name, value in self.options.items() if not name.startswith("spec")}
        return dataclasses.replace(self, options=options, draft=None, against_plain=False, sampled=())

    def prompts(self, vocab: int, longest: int) -> Iterator[tuple[Request, list[int]]]:
        """Each copy of each request, with its prompt. Past the shared part, it leaves the common text."""
        common = random.Random(self.seed).choices(range(vocab), k=longest)
        for index, request in enumerate(self.requests):
            for copy in range(request.copies):
                chance = random.Random(f"{self.seed}/{index}/{copy}")
                own = [(token + chance.randrange(1, vocab)) % vocab for token in common]
                yield request, (common[: request.shared] + own[request.shared :])[: request.prompt]

    def simpler(self) -> Iterator[Self]:
        for sampled in ((), *shared.simpler_requests(self.sampled)) if self.sampled else ():
            yield dataclasses.replace(self, sampled=sampled)
        if self.against_plain:
            yield dataclasses.replace(self, against_plain=False)
        for index in range(len(self.requests) if len(self.requests) > 1 else 0):
            yield self._with_request(index)
        for name in self.options:
            if name not in (METHOD, DRAFT_LENGTH):
                rest = {other: value for other, value in self.options.items() if other != name}
                yield dataclasses.replace(self, options=rest)
        for length in _smaller(self.options.get(DRAFT_LENGTH, 1), 1):
            yield dataclasses.replace(self, options=self.options | {DRAFT_LENGTH: length})
        for index, request in enumerate(self.requests):
            for item in request.simpler():
                yield self._with_request(index, item)
        if self.seed:
            yield dataclasses.replace(self, seed=0)

    def _with_request(self, index: int, *replacement: Request) -> Self:
        requests = (*self.requests[:index], *replacement, *self.requests[index + 1 :])
        return dataclasses.replace(self, requests=requests)

    def features(self) -> frozenset[str]:
        return frozenset({self.method, *self.options} - {"", METHOD, DRAFT_LENGTH})

    def traits(self) -> frozenset[str]:
        is_short = 1 in [*(item.prompt for item in self.requests), *(item.prompt for item in self.sampled)]
        return self.features() | ({"one-token prompt"} if is_short else set())

    def describe(self) -> str:
        flags = " ".join(f"{name.rpartition('.')[2]}={value}" for name, value in self.options.items())
        gpu = "" if self.gpu == DEFAULT_GPU else f" on {self.gpu}"
        parts = [(flags or "no speculation") + gpu, *(request.describe() for request in self.requests)]
        return "; ".join([*parts, *[f"then {shared.describe_requests(self.sampled)}"] * bool(self.sampled)])

    def loads_code(self) -> tuple[str, ...]:
        configs = (self.model, self.draft or {})
        return (*self.plugins, *code_loading_parts(self.options, (), "", {}, configs))


@dataclass(frozen=True)
class MethodSurvey(Case):
    """Asks which speculative methods and sampler modes a target declares, once the plugins are loaded."""

    TYPE: ClassVar[str] = "method-survey"
    SUITE: ClassVar[str] = "speculative"

    plugins: tuple[str, ...] = ()

    def loads_code(self) -> tuple[str, ...]:
        return self.plugins
