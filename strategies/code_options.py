"""The options and variables through which a case could make vLLM run code that the case names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

# By the shape of a name, so that an option added to vLLM tomorrow is caught too.
_CODE_OPTION = re.compile(
    r"remote_code|plugin|middleware|logits_processor|(^|_)(cls|class|module_path|passes|pass|factory|fn|hook)$"
    r"|auto_map|class_overrides|tool_server|extension|loggers?$|pylogging|logging_config|config_file|^config$|executable"
    r"|inductor_compile_config|cache_dir|chat_template$"
)
_IMPORT_PATH = re.compile(r"[A-Za-z_]\w*([.:]\w+)*[.:][A-Za-z_]\w*|.*\.(py|so|pkl|pt)")
_CODE_VARIABLE = re.compile(
    r"PLUGIN|PATH|_DIR|_ROOT|_LIB|_SO$|_FILE|_FOLDER|MODULE|SERIALIZATION|CONFIG|_CLS|_CLASS|FACTORY|HOST_IP"
)
_SWITCH_VALUE = re.compile(r"[\w+-]*|-?\d*\.\d+")


def is_code_option(name: str) -> bool:
    return any(_CODE_OPTION.search(part) for part in name.lstrip("-").replace("-", "_").lower().split("."))


def is_code_variable(name: str, value: str = "") -> bool:
    """Only vLLM's own plain switches are harmless: LD_PRELOAD, PYTHONPATH and their like are not."""
    return not (
        name.startswith("VLLM_") and not _CODE_VARIABLE.search(name) and _SWITCH_VALUE.fullmatch(value)
    )


def code_loading_parts(
    options: Mapping[str, object],
    arguments: Iterable[str],
    yaml: str,
    env: Mapping[str, str],
    model_configs: Iterable[Mapping[str, object]],
) -> list[str]:
    """Errs on the side of caution: what it cannot read as a table, it does not vouch for."""
    parts = [f"--{name}" for name in _suspects(options, "")]
    parts += [f"the argument {word}" for word in arguments if not re.fullmatch(r"-O\d", word)]
    parts += ["a --config file"] if yaml else []
    parts += [name for name, value in env.items() if is_code_variable(name, value)]
    parts += ["auto_map in config.json" for config in model_configs if "auto_map" in config]
    return parts


def _suspects(value: object, name: str) -> Iterator[str]:
    if name and (is_code_option(name) or _abbreviates_code_option(name)) and value is not False:
        yield name
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _suspects(item, f"{name}.{key}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _suspects(item, name)
    elif isinstance(value, str) and (_IMPORT_PATH.fullmatch(value) or value.lstrip().startswith(("{", "-"))):
        yield name


def _abbreviates_code_option(name: str) -> bool:
    """argparse takes any unambiguous prefix. Other code options show themselves by their value."""
    return "trust-remote-code".startswith(name.replace("_", "-")) or "=" in name
