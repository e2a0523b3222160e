"""One entry of the tables beside this file."""

from __future__ import annotations

from dataclasses import dataclass, field

from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.engine.profiles import Config


@dataclass(frozen=True)
class Override:
    like: str = ""  # the model type whose config class to start from
    own_class: str = ""  # the name of the config class that its checkpoints bring, of which one is made up
    config: Config = field(default_factory=dict)  # changes, before the config is made small
    exactly: Config = field(default_factory=dict)  # and after
    narrow: Config = field(default_factory=dict)  # and after it is made narrow, for the `run` stage
    options: Options = field(default_factory=dict)
    like_a_checkpoint: bool = False  # in all that bears on its failure, which is then a finding
    language: str = ""  # the architecture whose entry holds for its `text_config`
    processed_like: str = ""  # the model type whose processor it has
    files: dict[str, Config] = field(default_factory=dict)  # changes to the JSON files that are made up
    tokens: dict[str, str] = field(default_factory=dict)  # by name, those that its code does not tell
    beside: str = ""  # for a draft, the architecture that it drafts for
    method: str = ""  # by which it drafts, if its name does not tell
    in_the_host: bool = (
        False  # its weights are, as those of an MTP draft are unless it has a config of its own
    )


def merged(config: Config, changes: Config) -> Config:
    """`...` takes a key away, so that the config class works it out again."""
    whole = config | {
        key: merged(config[key], value)
        if isinstance(value, dict) and isinstance(config.get(key), dict)
        else value
        for key, value in changes.items()
    }
    return {key: value for key, value in whole.items() if value is not ...}
