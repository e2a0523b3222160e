"""A trace: a small engine, and what happens to it. After its last step, the engine runs until it is idle."""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

from vllm_harness.strategies.case import Case
from vllm_harness.strategies.command_line import Options, to_words
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import METHOD_DRAFTS, Config
from vllm_harness.strategies.plain import to_plain
from vllm_harness.strategies.scheduler.actions import Action, Add, Run, smaller

LayerKind = Literal["full", "sliding", "chunked", "mamba"]
Drafter = Literal["", "ngram", "eagle", "draft_model", "dflash"]
Role = Literal["", "consumer", "both"]

_LEAST = {"block_size": 4, "max_len": 2, "budget": 1, "max_seqs": 1, "spare": 0, "drafts": 1}
_MOST = 4096  # the profiles' longest context
_SHORT = 12  # until a trace is down to so many steps, it is not worth simplifying each
_CONNECTOR = {
    "kv_connector": "ScriptedConnector",
    "kv_connector_module_path": "vllm_harness.inside.scheduler.connector",
}


@dataclass(frozen=True)
class Layer:
    kind: LayerKind = "full"
    # A sliding layer's window, a chunked one's chunk, or the steps in which a Mamba layer's kernel
    # can save a state in the middle of a prefill (0 if it cannot).
    span: int = 0
    scale: int = 1  # its blocks hold so many times `block_size`

    def __post_init__(self) -> None:
        if self.span < (self.kind in ("sliding", "chunked")) or self.scale not in (1, 2, 4):
            raise ValueError(f"a {self.kind} layer cannot have span {self.span} and scale {self.scale}")
        if self.kind == "mamba" and self.scale > 1:
            raise ValueError("vLLM gives a Mamba layer the smallest block, so its scale must be 1")

    def describe(self) -> str:
        scale = f" with blocks x{self.scale}" if self.scale > 1 else ""
        return f"{self.kind}{f' {self.span}' if self.span else ''}{scale}"


@dataclass(frozen=True)
class Trace(Case):
    TYPE: ClassVar[str] = "trace"
    SUITE: ClassVar[str] = "scheduler"

    steps: tuple[Action, ...] = ()
    layers: tuple[Layer, ...] = (Layer(),)
    block_size: int = 4
    max_len: int = 32
    budget: int = 32  # tokens a step
    max_seqs: int = 4
    spare: int = 0  # blocks beyond the fewest with which the target agrees to start
    prefix_caching: bool = True
    async_scheduling: bool = False
    drafter: Drafter = ""
    drafts: int = 1
    adapters: int = 0  # in one batch
    images: bool = False
    connector: Role = ""
    context_ranks: int = 1
    options: Options = field(default_factory=dict)  # more flags of `vllm serve`, as in an engine case

    def __post_init__(self) -> None:
        for name, least in (_LEAST | {"block_size": 1, "adapters": 0, "context_ranks": 1}).items():
            if not least <= (value := getattr(self, name)) <= _MOST:
                raise ValueError(f"{name} is {value}; it must be from {least} to {_MOST}")
        if min((layer.scale for layer in self.layers), default=0) != 1:
            raise ValueError("a trace needs a layer whose scale is 1")
        if self.images and self.has("mamba"):
            raise ValueError("no model profile has both images and Mamba layers")
        if len({add.request for add in self.requests}) < len(self.requests):
            raise ValueError("two requests have the same number")
        for add in self.requests:
            if add.length >= self.max_len:
                raise ValueError(f"request {add.request} has {add.length} tokens, which fills max_len")
            if add != self._fitted(add):
                raise ValueError(f"request {add.request} needs adapters, images or a connector")

    @property
    def requests(self) -> list[Add]:
        return [step for step in self.steps if isinstance(step, Add)]

    def has(self, kind: LayerKind) -> bool:
        return any(layer.kind == kind for layer in self.layers)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def engine(self) -> EngineCase:
        """The command from which the engine's config is built."""
        options: Options = {
            "block-size": self.block_size,
            "max-model-len": self.max_len,
            "max-num-batched-tokens": self.budget,
            "max-num-seqs": self.max_seqs,
            "enable-prefix-caching": self.prefix_caching,
            "async-scheduling": self.async_scheduling,
        }
        model, changes = self._model()
        options |= {"mm-processor-cache-gb": 0} if self.images else {"skip-tokenizer-init": True}
        if self.drafter:
            options["speculative-config"] = {"method": self.drafter, "num_speculative_tokens": self.drafts}
        if self.adapters:
            options |= {"enable-lora": True, "max-loras": self.adapters}
        if self.connector:
            options["kv-transfer-config"] = _CONNECTOR | {"kv_role": f"kv_{self.connector}"}
        if (ranks := self.context_ranks) > 1:
            options |= {"tensor-parallel-size": ranks, "decode-context-parallel-size": ranks}
        draft = METHOD_DRAFTS.get(self.drafter, "")
        tables = {name: value for name, value in options.items() if isinstance(value, dict)}
        keys = {f"{name}.{key}": value for name, table in tables.items() for key, value in table.items()}
        plain = {name: value for name, value in options.items() if name not in tables}
        return EngineCase(model, changes, draft, options=plain | keys | self.options, upto="config")

    def _model(self) -> tuple[str, Config]:
        """The profile that vLLM's config stage treats as it would a model with these layers."""
        if self.images:
            return "multimodal", {}
        if all(layer.kind == "mamba" for layer in self.layers):
            return "mamba", {}
        changes: Config = {"num_key_value_heads": 1} if self.context_ranks > 1 else {}
        if chunks := [layer.span for layer in self.layers if layer.kind == "chunked"]:
            changes["attention_chunk_size"] = chunks[0]
        return "hybrid" if self.has("mamba") else "dense", changes

    def _fitted(self, add: Add) -> Add:
        """Without what this engine cannot take."""
        changes: dict[str, Any] = {"adapter": 0} if add.adapter and not self.adapters else {}
        if not self.images and any(run.image for run in add.prompt):
            changes["prompt"] = tuple(Run(run.length, run.first) for run in add.prompt)
        if not self.connector and (add.remote or add.fails_at or add.load != "async"):
            changes |= {"remote": 0, "fails_at": 0, "load": "async"}
        if add.sends and self.connector != "both":
            changes["sends"] = False
        return dataclasses.replace(add, **changes) if changes else add

    def loads_code(self) -> tuple[str, ...]:
        return EngineCase(options=self.options).loads_code()

    def features(self) -> frozenset[str]:
        switches = {name for name, plain in _SWITCHES.items() if getattr(self, name) != plain}
        named = {name if name != "prefix_caching" else "no prefix caching" for name in switches}
        kinds = {layer.kind for layer in self.layers} - {"full"}
        unequal = ["unequal blocks" for layer in self.layers if layer.scale > 1]
        saving = ["checkpoints" for layer in self.layers if layer.kind == "mamba" and layer.span]
        return frozenset(named).union(
            kinds, unequal, saving, self.options, *(step.features for step in self.steps)
        )

    def traits(self) -> frozenset[str]:
        most_slots = self.drafts + 1  # that a drafter takes from a step's budget
        tight = {
            "drafts fill a block": self.drafts >= self.block_size,
            "drafts fill the budget": self.budget <= self.drafts + most_slots,
            "a block fills the budget": 0 <= self.budget - self.block_size < most_slots,
        }
        return self.features() | {
            f"spare={self.spare}",
            *(name for name in tight if self.drafter and tight[name]),
        }

    def describe(self) -> str:
        plain = to_plain(self.replace(steps=(), layers=(Layer(),), options={}))
        settings = [f"{name}={value}" for name, value in plain.items() if name != "type"]
        layers = " + ".join(layer.describe() for layer in self.layers)
        flags = [shlex.join(to_words(self.options))] if self.options else []
        steps = "; ".join([*(step.describe() for step in self.steps), "run until idle"])
        return f"{', '.join([f'{layers} layers', *settings, *flags])}: {steps}"

    def simpler(self) -> Iterator[Self]:
        for changes in self._simplifications():
            try:
                engine = self.replace(**changes | {"steps": ()})
                steps = changes.get("steps", self.steps)
                fitted = (engine._fitted(step) if isinstance(step, Add) else step for step in steps)
                yield engine.replace(steps=tuple(fitted))
            except ValueError:  # such as a context too short for a prompt
                continue

    def _simplifications(self) -> Iterator[dict[str, Any]]:
        steps, size = self.steps, len(self.steps)
        while size := size // 2:
            for at in reversed(range(0, len(steps), size)):
                yield {"steps": steps[:at] + steps[at + size :]}
        yield from self._simpler_engines()
        for feature in sorted(set().union(*(step.features for step in steps))):
            yield {"steps": tuple(filter(None, (_without(feature, step) for step in steps)))}
        for at, step in enumerate(steps if len(steps) <= _SHORT else ()):
            yield from ({"steps": (*steps[:at], less, *steps[at + 1 :])} for less in step.simpler())
        for name, least in _LEAST.items():
            value = getattr(self, name)
            halved = [value // 2] if value >= 2 * least else []
            yield from ({name: less} for less in (halved if name == "block_size" else smaller(value, least)))

    def _simpler_engines(self) -> Iterator[dict[str, Any]]:
        for name in self.options:
            yield {"options": {key: value for key, value in self.options.items() if key != name}}
        for name, plain in _SWITCHES.items():
            if getattr(self, name) != plain:
                yield {name: plain} | ({"drafts": 1} if name == "drafter" else {})
        for at, layer in enumerate(self.layers):
            others: list[tuple[Layer, ...]] = [()]
            others += [(Layer(scale=layer.scale),)] if layer.kind != "full" else []
            others += [(Layer(layer.kind, layer.span),)] if layer.scale > 1 else []
            others += [(Layer("mamba"),)] if layer.kind == "mamba" and layer.span else []
            yield from ({"layers": self.layers[:at] + other + self.layers[at + 1 :]} for other in others)
        if len(self.layers) > 1:
            yield {"layers": (Layer(),)}


_SWITCHES = {
    item.name: item.default
    for item in dataclasses.fields(Trace)
    if item.name not in ("steps", "layers", "options", *_LEAST)
}


def _without(feature: str, step: Action) -> Action | None:
    if feature not in step.features:
        return step
    return next((less for less in step.simpler() if feature not in less.features), None)
