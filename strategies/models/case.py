"""A registered architecture, and an engine case whose config.json is derived from its config class."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal, Self

from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.gpus import DEFAULT_GPU

Kind = Literal["text", "pooling", "multimodal", "draft", "backend"]


@dataclass(frozen=True)
class RegistrySurvey(Case):
    """Asks a worker for the target's architectures. Those in `names` come with their config classes."""

    TYPE: ClassVar[str] = "registry-survey"
    SUITE: ClassVar[str] = "config"

    names: tuple[str, ...] = ()
    gpu: str = DEFAULT_GPU
    platform: str = "cuda"
    plugins: tuple[str, ...] = ()

    def loads_code(self) -> tuple[str, ...]:
        return self.plugins


@dataclass(frozen=True)
class Architecture:
    name: str
    kind: Kind
    files: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()  # the files of other models that it needs, nearest first
    from_plugin: bool = False
    in_transformers: bool = False
    config_class: str = ""  # none if its checkpoints bring their own
    defaults: Config = field(default_factory=dict)  # of that class
    reads: tuple[str, ...] = ()  # keys that its code takes from a config, with no fallback
    like: str = ""  # with no config class of its own, the architecture whose class stands in
    host: str = (
        ""  # for a draft, the architecture that it serves beside; the fields above are then that one's
    )
    problem: str = ""  # why its config class gave no defaults


@dataclass(frozen=True)
class ModelCase(EngineCase):
    """`model` is the architecture's name. No checkpoint is known to have this `model_config`."""

    TYPE: ClassVar[str] = "model"
    SUITE: ClassVar[str] = "models"

    needed: tuple[str, ...] = ()  # the options that belong to the derived config, and are never taken away
    has_reference: bool = True  # False at `run`, where its output is only compared with a base's
    like_a_checkpoint: bool = False  # someone has compared the config with a published one
    varied: tuple[str, ...] = ()  # the keys of `model_config` that were moved off their class's defaults

    @property
    def is_a_draft(self) -> bool:
        """Then `model_config` is that of the model that it drafts for."""
        return self.model not in self.model_config.get("architectures", [self.model])

    @property
    def is_plain(self) -> bool:
        return self == self.plain()

    def plain(self) -> Self:
        """With nothing that a user or the search has added."""
        kept = {name: self.options[name] for name in self.needed if name in self.options}
        case = self.replace(options=kept, arguments=(), yaml="", env={}, files={})
        return case if self.is_a_draft else case.replace(draft="", draft_config={}, draft_files={})

    def with_config(self, changes: Config) -> Self:
        """A variant, which is a derived config in its own right."""
        config = self.model_config | changes
        return self.replace(model_config=config, varied=tuple(changes), like_a_checkpoint=False)

    @property
    def title(self) -> str:
        changes = ", ".join(f"{key} = {json.dumps(self.model_config[key])}" for key in self.varied)
        return f"a variant of {self.model} ({changes})" if changes else self.model

    def describe(self) -> str:
        return super().describe() + (f", as {self.title}" if self.varied else "")

    def features(self) -> frozenset[str]:
        return frozenset({f"model {self.model}", *self.options, *self.env, *self.varied} - set(self.needed))

    def simpler(self) -> Iterator[Self]:
        if not self.is_plain:
            yield self.plain()
        yield from (self.without_option(name) for name in self.options if name not in self.needed)
