"""What a target declares: its speculative methods, who serves each, and its sampler's modes."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import json
import re
import typing
from pathlib import Path
from typing import Any

from vllm_harness.inside.errors import one_line
from vllm_harness.inside.speculative.needs import host_architecture, target_keys
from vllm_harness.inside.speculative.sampler_kernels import sampler_modes
from vllm_harness.records.methods import Method, Survey
from vllm_harness.strategies.speculative.method_setups import KNOWN_METHODS

_CONFIG_CLASSES = "vllm.v1.worker.gpu.spec_decode.speculator_config"


def _speculators_folder() -> Path:
    spec = importlib.util.find_spec("vllm")
    return Path(spec.origin if spec and spec.origin else "vllm").parent / "v1/worker/gpu/spec_decode"


def has_config_classes() -> bool:
    """Whether each method has a config class, and there is one model runner. It imports nothing."""
    return (_speculators_folder() / "speculator_config.py").exists()


def survey() -> Survey:
    from vllm import envs
    from vllm.config import speculative
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    aliases = set(typing.get_args(speculative.MTPModelTypes)) - {"mtp"}  # all are rewritten to "mtp"
    names = [name for name in typing.get_args(speculative.SpeculativeMethod) if name not in aliases]
    if has_config_classes():
        registry = importlib.import_module(_CONFIG_CLASSES)
        methods = [
            _configured(name, registry) for name in (*names, *registry.registered_speculative_methods())
        ]
    else:
        methods = [Method(name, has_speculator=_is_known_to_runner(name)) for name in names]
    return Survey(
        methods=tuple(methods),
        modes=sampler_modes(),
        can_run=has_config_classes(),
        has_two_runners="VLLM_USE_V2_MODEL_RUNNER" in envs.environment_variables and not has_config_classes(),
    )


def _configured(name: str, registry: Any) -> Method:
    from vllm.utils.import_utils import resolve_obj_by_qualname

    plugged = name in registry.registered_speculative_methods()
    if not plugged and name not in registry._CONFIG_BY_METHOD:
        return Method(name, has_speculator=_is_known_to_runner(name))
    try:
        if plugged:
            config = registry.get_custom_speculator_config_class(name)
        else:
            config = resolve_obj_by_qualname(registry._CONFIG_BY_METHOD[name])
    except Exception as error:
        return Method(name, plugged=plugged, broken=one_line(error))
    paths = registry._CONFIG_BY_METHOD
    borrowed = not plugged and config.base_method != name and paths.get(config.base_method) == paths[name]
    # Some methods have a speculator for each family of targets, and none of their own.
    by_target = getattr(registry, "_CONFIG_BY_TARGET_MODEL_TYPE", {}).get(name, {})
    if config.speculator_class is None and by_target:
        config = resolve_obj_by_qualname(next(iter(by_target.values())))
    lineage = [vars(ancestor).get("base_method") for ancestor in config.__mro__]
    is_new = name not in KNOWN_METHODS
    host = host_architecture(name, config) if is_new else ""
    return Method(
        name,
        plugged=plugged,
        host=host,
        target_keys=tuple(target_keys(config, host)) if is_new else (),
        supplied=json.loads(json.dumps(getattr(config, "fuzz_setup", {}), default=repr)),
        lineage=tuple(dict.fromkeys(base for base in lineage if base)),
        needs_draft=issubclass(config, registry.DraftModelSpeculatorConfig),
        has_speculator=config.speculator_class is not None and not borrowed,
        speculator=(config.speculator_class or "").rpartition(".")[2],
    )


def _is_known_to_runner(method: str) -> bool:
    return _squeezed(method) in _names_in_runner()


def _squeezed(name: str) -> str:
    return re.sub(r"^uses?_|Speculator$|_", "", name).lower()


@functools.cache
def _names_in_runner() -> set[str]:
    """How the speculators' code names a method: by a class, a `use_x()` test, or a comparison."""
    names = set()
    folder = _speculators_folder()
    for path in set(folder.rglob("*.py")) - {folder / "speculator.py"}:  # which has only base classes
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef) and node.name.endswith("Speculator"):
                names.add(node.name)
            elif (
                isinstance(node, ast.Attribute) and re.match("uses?_", node.attr) and path.stem == "__init__"
            ):
                names.add(node.attr)
            elif isinstance(node, ast.Compare) and ast.unparse(node.left).endswith(".method"):
                names |= {str(item.value) for item in ast.walk(node) if isinstance(item, ast.Constant)}
    return set(map(_squeezed, names))
