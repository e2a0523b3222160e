"""A config class for a model whose checkpoints bring their own. It holds any key, at any depth."""

from __future__ import annotations

from vllm_harness.strategies.engine.profiles import Config

_MODULE = "made_up_config"
_SOURCE = """\
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig


def part(value):
    if not (isinstance(value, dict) and "model_type" in value):
        return value
    if value["model_type"] in CONFIG_MAPPING:
        return AutoConfig.for_model(**value)
    return PreTrainedConfig(**{{key: part(item) for key, item in value.items()}})


class {name}(PreTrainedConfig):
    model_type = {model_type!r}

    def __init__(self, **keys):
        super().__init__(**{{key: part(value) for key, value in keys.items()}})
"""


def with_own_class(config: Config, name: str) -> Config:
    return config | {"auto_map": {"AutoConfig": f"{_MODULE}.{name}"}}


def class_files(config: Config) -> dict[str, str]:
    """Empty, unless the config came from `with_own_class`."""
    table = config.get("auto_map")
    module, _, name = str(table.get("AutoConfig") if isinstance(table, dict) else "").partition(".")
    if module != _MODULE or not name.isidentifier():
        return {}
    return {f"{_MODULE}.py": _SOURCE.format(name=name, model_type=str(config.get("model_type")))}
