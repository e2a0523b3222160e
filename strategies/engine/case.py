"""A `vllm serve` command on a simulated GPU."""

from __future__ import annotations

import dataclasses
import itertools
import json
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self, get_args

from vllm_harness.strategies.case import Case
from vllm_harness.strategies.code_options import code_loading_parts
from vllm_harness.strategies.command_line import Options, nested, to_words
from vllm_harness.strategies.credentials import redacted, redacted_variables, redacted_words
from vllm_harness.strategies.engine.carried import Files, check_paths, code_among
from vllm_harness.strategies.engine.profiles import PROFILES, Config
from vllm_harness.strategies.engine.requests import (
    USUAL_REQUESTS,
    Request,
    describe_requests,
    simpler_requests,
)
from vllm_harness.strategies.gpus import DEFAULT_GPU, Gpu, find_gpu
from vllm_harness.strategies.plain import suggestion, to_plain

Stage = Literal["config", "build", "compile", "serve", "run"]
STAGES: tuple[Stage, ...] = get_args(Stage)
Exercise = Literal[
    "longest-prompt",
    "reset-prefix-cache",
    "reset-connector",
    "sleep",
    "reload-weights",
    "reload-adapters",
    "move-experts",
    "video",
    "audio",
]
DEFAULT_GPUS = 8
DRAFT_OPTION = "speculative-config.model"
_PLAIN_FIELDS = ("model", "draft", "gpu", "gpus", "platform", "via")


@dataclass(frozen=True)
class EngineCase(Case):
    """`model_config` changes the profile that `model` names; for any other name it is the whole config.json.

    The same goes for `draft`, whose folder becomes the speculative config's model.
    """

    TYPE: ClassVar[str] = "engine"
    SUITE: ClassVar[str] = "config"

    model: str = "dense"
    model_config: Config = field(default_factory=dict)
    draft: str = ""
    draft_config: Config = field(default_factory=dict)
    options: Options = field(
        default_factory=dict
    )  # flags without their dashes; "a.b" is a key of a JSON flag
    arguments: tuple[str, ...] = ()  # more words of the command line, passed on as they are
    yaml: str = ""  # the text of a file for vLLM's --config
    env: dict[str, str] = field(default_factory=dict)
    gpu: str = DEFAULT_GPU
    gpus: int = DEFAULT_GPUS
    platform: Literal["cuda", "out-of-tree", "out-of-tree-pcp"] = "cuda"
    plugins: tuple[str, ...] = ()
    upto: Stage = "build"
    via: Literal["flags", "yaml", "python"] = "flags"  # how `options` reach vLLM
    defaults: Options = field(default_factory=dict)  # options that only state their default value
    optimized: tuple[str, ...] = ()  # files of vLLM whose asserts are dropped, as under `python -O`
    graph_fallback: bool = (
        True  # False asks the graph manager for the configured mode, whatever the runner chose
    )
    traced: bool = False  # Dynamo traces the model, as it does in a real start; that takes ten times as long
    requests: tuple[Request, ...] = ()  # what the `run` stage serves, in place of its usual ones
    exercises: tuple[Exercise, ...] = ()  # what is done to the engine afterwards, where its options allow
    real_weights: str = ""  # a folder with the model's own checkpoint, for the `run` stage
    model_files: Files = field(default_factory=dict)  # what lies beside config.json; of weights, outlines
    draft_files: Files = field(default_factory=dict)
    files: Files = field(default_factory=dict)  # those that options name, as "carried/PATH"
    gpu_memory_mib: int = 0  # in place of that GPU's own
    # Set by the search alone, where it has bent a profile into a config.json that no checkpoint would have.
    odd_config: bool = False

    def __post_init__(self) -> None:
        check_paths(self.model_files, self.draft_files, self.files)
        object.__setattr__(self, "gpu", find_gpu(self.gpu).name)
        for name in ("options", "defaults", "model_config", "draft_config", "yaml"):
            object.__setattr__(self, name, redacted(getattr(self, name)))
        object.__setattr__(self, "env", redacted_variables(self.env))
        object.__setattr__(self, "arguments", tuple(redacted_words(self.arguments)))
        if self.gpus < 1:
            raise ValueError(f"gpus is {self.gpus}; it must be at least 1")
        if self.gpu_memory_mib < 0:
            raise ValueError(f"gpu_memory_mib is {self.gpu_memory_mib}; it cannot be negative")
        for name, config in ((self.model, self.model_config), (self.draft or "small", self.draft_config)):
            if (
                name not in PROFILES
                and not config
                and "params.json" not in self.model_files | self.draft_files
            ):
                raise ValueError(f"unknown model profile {name!r}; {suggestion(name, PROFILES)}")
        if bad := [
            name for name, value in self.env.items() if not name or "=" in name or "\0" in name + value
        ]:
            raise ValueError(f"{bad[0]!r} cannot be set as an environment variable")

    @property
    def target_json(self) -> Config:
        return PROFILES.get(self.model, {}) | self.model_config

    @property
    def draft_json(self) -> Config:
        return PROFILES.get(self.draft, {}) | self.draft_config if self.draft else {}

    @property
    def simulated_gpu(self) -> Gpu:
        return find_gpu(self.gpu).with_memory(self.gpu_memory_mib)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def with_options(self, options: Options) -> Self:
        return self.replace(options=self.options | options)

    def without_option(self, name: str) -> Self:
        return self.replace(options=_without(self.options, name))

    def all_options(self, draft_folder: str) -> Options:
        return ({DRAFT_OPTION: draft_folder} if self.draft else {}) | self.defaults | self.options

    def option_names(self) -> list[str]:
        """Return the name of each option, whether it is in `options`, in `arguments` or in `yaml`."""
        flags = (word.partition("=")[0].lstrip("-") for word in self.arguments if word.startswith("-"))
        names = (*self.all_options(""), *flags, *re.findall(r"(?m)^\s*([\w.-]+):", self.yaml))
        return list(dict.fromkeys(names))

    def serve_words(self, model_folder: str, draft_folder: str) -> list[str]:
        """What follows `vllm serve`, but for the file that `yaml` stands for."""
        return [model_folder, *to_words(self.all_options(draft_folder)), *self.arguments]

    def features(self) -> frozenset[str]:
        if self.via == "yaml":  # a reader of YAML goes wrong on kinds of values, whatever their names
            values = nested(self.options).values()
            return frozenset(
                repr(value) if isinstance(value, bool) else type(value).__name__ for value in values
            )
        model = [] if self.model == "dense" else [f"model {self.model}"]
        return frozenset((*self.options, *self.defaults, *self.env, *self.model_config, *model))

    def traits(self) -> frozenset[str]:
        requests = self.requests or USUAL_REQUESTS if self.upto == "run" else ()
        stated = {f"{name}={_word(value)}" for name, value in self._departures().items()}
        return self.features() | stated | {"a prompt of one token" for item in requests if item.prompt == 1}

    def needs(self) -> frozenset[str]:
        return frozenset(f"{re.escape(name)}={_like(value)}" for name, value in self._departures().items())

    def _departures(self) -> Options:
        """All that sets it apart from the plainest case, but for its stage."""
        fields = to_plain(self)
        named = {name: fields[name] for name in _PLAIN_FIELDS if name in fields}
        for name, profile in (("model_config", self.model), ("draft_config", self.draft)):
            if profile in PROFILES:
                named |= {f"{name}.{key}": value for key, value in getattr(self, name).items()}
        return named | self.defaults | self.options | self.env

    def loads_code(self) -> tuple[str, ...]:
        configs = (self.target_json, self.draft_json)
        return (
            *self.plugins,
            *code_among(self.model_files, self.draft_files, self.files),
            *code_loading_parts(self.all_options("draft"), self.arguments, self.yaml, self.env, configs),
        )

    def describe(self) -> str:
        words = [f"{name}={value}" for name, value in self.env.items()]
        words += self.serve_words(self.model, self.draft)
        extras = [f"on {self.gpus} x {self.gpu}" if self.gpus != DEFAULT_GPUS else f"on {self.gpu}"]
        for name, changes in ((self.model, self.model_config), (self.draft, self.draft_config)):
            if changes and name in PROFILES:
                extras.append(f"{name} with {json.dumps(changes)}")
        extras += [f"with {self.gpu_memory_mib} MiB"] if self.gpu_memory_mib else []
        extras += [f"platform {self.platform}"] if self.platform != "cuda" else []
        extras += [f"given through {self.via}"] if self.via != "flags" else []
        extras += ["with a --config file"] if self.yaml else []
        extras += [describe_requests(self.requests)] if self.requests else []
        extras += [f"then {' and '.join(self.exercises)}"] if self.exercises else []
        extras += ["with its real weights"] if self.real_weights else []
        return f"{shlex.join(words)} {', '.join(extras)}"

    def simpler(self) -> Iterator[Self]:
        yield from (
            self.replace(upto=stage, requests=(), real_weights="")
            for stage in STAGES[: STAGES.index(self.upto)]
            if stage != "compile"
        )
        for gone in self.exercises:
            yield self.replace(exercises=tuple(name for name in self.exercises if name != gone))
        if len(self.requests) > len(USUAL_REQUESTS):  # first, since they make each other step slow
            yield from (
                self.replace(requests=few) for few in itertools.islice(simpler_requests(self.requests), 2)
            )
        speculative = [name for name in self.options if name.startswith("speculative-config")]
        if speculative or self.draft:
            yield self.replace(
                options=_without(self.options, *speculative), draft="", draft_config={}, draft_files={}
            )
        names = list(self.options)
        if len(names) > 3:
            yield self.replace(options=_without(self.options, *names[: len(names) // 2]))
            yield self.replace(options=_without(self.options, *names[len(names) // 2 :]))
        yield from map(self.without_option, names)
        yield from (self.replace(defaults=_without(self.defaults, name)) for name in self.defaults)
        yield from (self.replace(env=_without(self.env, name)) for name in self.env)
        yield from self._simpler_models()
        plain = EngineCase()
        for name in ("traced", "via", "platform", "gpus", "gpu_memory_mib", "gpu"):
            if getattr(self, name) != getattr(plain, name):
                yield self.replace(**{name: getattr(plain, name)})
        for name, value in self.options.items():
            if type(value) is int and value > 1:
                yield from (
                    self.with_options({name: less}) for less in sorted({1, 2, value // 2}) if less < value
                )
        if self.upto == "run":
            yield from (self.replace(requests=requests) for requests in simpler_requests(self.requests))

    def _simpler_models(self) -> Iterator[Self]:
        if self.model in PROFILES:
            yield from (
                self.replace(model_config=_without(self.model_config, key)) for key in self.model_config
            )
        if self.draft in PROFILES:
            yield from (
                self.replace(draft_config=_without(self.draft_config, key)) for key in self.draft_config
            )
        if self.model != "dense":
            yield self.replace(model="dense", model_config={}, model_files={})


def _without(table: Options, *keys: str) -> Options:
    return {key: value for key, value in table.items() if key not in keys}


def _word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _like(value: object) -> str:
    """A pattern for a word itself, for any number of the same sign, and for any list or table."""
    if type(value) in (int, float):
        return r"(-.*|0|0\.0)" if float(_word(value)) <= 0 else r"[0.]*[1-9].*"
    return ".*" if value and isinstance(value, list | dict) else re.escape(_word(value))
