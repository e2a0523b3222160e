"""Reads the target's options off its argument parser, config classes and environment switches."""

from __future__ import annotations

import argparse
import ast
import contextlib
import dataclasses
import functools
import inspect
import itertools
import re
import sys
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import vllm
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models.registry import ModelRegistry

from vllm_harness.inside.engine.conditions import ValidationSource
from vllm_harness.inside.engine.option_members import members_of
from vllm_harness.inside.engine.option_values import (
    bounds_of,
    config_class,
    default_of,
    oddities_for,
    values_for,
)
from vllm_harness.strategies.code_options import is_code_option, is_code_variable
from vllm_harness.strategies.engine.option_space import Option, OptionSpace
from vllm_harness.strategies.plain import to_plain

_LEFT_OUT = {
    "names a socket": (
        r"(^|_)(host|ip|port|ports|address|addr|endpoint|url|uri|uds|socket)$" r"|grpc|ssl|multi_port"
    ),
    "needs real files": (
        r"(^|_)(path|download_dir|file|folder|revision|tokenizer|hf_token|model_weights|template)(_|$)"
        r"|^model(_tag)?$"
    ),
    "sets up logging, which the harness reads": r"^logging|^log_level|^configure_logging|^help$",
    "is filled in by vLLM itself": r"^_|^(target|draft)_(model|parallel)_config$",
    "picks the kind of device, which the harness simulates": r"^device$|^target_device$",
}
_NO_VALUES = "has a type from which no value can be made"


class _Surveyor:
    def __init__(self) -> None:
        self.package = Path(vllm.__file__).parent
        self.source = ValidationSource(self.package)
        self.options: list[Option] = []
        self.left_out: dict[str, str] = {}
        self._sections = {hint_name: config_class(hint) for hint_name, hint in _hints(VllmConfig).items()}

    def add_flag(self, action: argparse.Action, owner: type | None) -> None:
        flag = next((word[2:] for word in action.option_strings if word.startswith("--")), None)
        if flag is None or self._is_left_out(flag):
            return
        engine_hints = _hints(AsyncEngineArgs)
        if action.dest not in _fields(AsyncEngineArgs) and not re.search(
            r"parallel|headless|server_count", action.dest
        ):
            self.left_out[flag] = "belongs to the HTTP server"
            return
        own_hint = _hints(owner).get(action.dest) if owner else None
        hint = own_hint or engine_hints.get(action.dest, bool if action.nargs == 0 else action.type)
        if section := config_class(hint) or self._sections.get(action.dest):
            self._add_section(flag, section)
        elif action.nargs == 0:
            can_negate = isinstance(action, argparse.BooleanOptionalAction)
            self._add(
                flag,
                bool if can_negate else typing.Literal[True],
                action.default if can_negate else None,
                None,
                action.help or "",
            )
        else:
            choices = [choice for choice in action.choices or () if choice not in (None, "None")]
            hint = typing.Literal[tuple(choices)] if choices and action.nargs is None else hint
            field = _fields(owner).get(action.dest) if owner else None
            self._add(flag, hint, action.default, bounds_of(hint, field), action.help or "")

    def add_variables(self) -> None:
        """The switches that validation reads. Their types are declared only for type checkers."""
        for node in ast.walk(ast.parse((self.package / "envs.py").read_bytes())):
            if not (isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name)):
                continue
            name = node.target.id
            if (
                name not in self.source.names
                or not name.startswith("VLLM_")
                or self._is_left_out(name.lower()[5:], name)
            ):
                continue
            if is_code_variable(name):
                self.left_out[name] = "loads code"
                continue
            with contextlib.suppress(Exception):
                hint = eval(ast.unparse(node.annotation), vars(typing).copy())
                values, edges = values_for(
                    hint, getattr(vllm.envs, name), {}, self.source.compared.get(name, ())
                )
                words = [
                    [
                        str(int(item) if isinstance(item, bool) else item)
                        for item in items
                        if not isinstance(item, list)
                    ]
                    for items in (values[:4], edges[:1])
                ]
                if words[0]:
                    self.options.append(Option(name, tuple(words[0]), tuple(words[1]), is_variable=True))
                    continue
            self.left_out[name] = _NO_VALUES

    def _add_section(self, prefix: str, section: type) -> None:
        hints = _hints(section)
        for name, field in _fields(section).items():
            if self._is_left_out(name, f"{prefix}.{name}") or getattr(
                field.default, "init", field.init
            ) not in (True, None):
                continue
            inner = config_class(hints.get(name))
            if inner and prefix.count(".") < 1:
                self._add_section(f"{prefix}.{name}", inner)
            else:
                self._add(
                    f"{prefix}.{name}",
                    hints.get(name),
                    default_of(field),
                    bounds_of(hints.get(name), field),
                    _documentation(section).get(name, ""),
                )

    def _add(
        self, name: str, hint: Any, default: Any, bounds: dict[str, float] | None, documentation: str
    ) -> None:
        default = default if type(default) in (bool, int, float, str) else None
        leaf = Option(name).leaf
        # A one-word name such as `backend` belongs to several classes, whose constants would be mixed up.
        compared = [
            item
            for item in self.source.compared.get(leaf, ())
            if "_" in leaf or not isinstance(item, str) or "." not in name
        ]
        values, edges = values_for(hint, default, bounds or {}, compared)
        members, keys = members_of(name, hint, documentation)
        if (oddities := oddities_for(hint)) or values:
            self.options.append(
                Option(
                    name,
                    tuple(values),
                    tuple(edges),
                    tuple(oddities),
                    default,
                    documentation=" ".join(documentation.split()),
                    members=members,
                    keys=keys,
                )
            )
        else:
            self.left_out[name] = _NO_VALUES

    def _is_left_out(self, name: str, shown: str = "") -> bool:
        word = name.replace("-", "_")
        reasons = [reason for reason, pattern in _LEFT_OUT.items() if re.search(pattern, word)]
        if reasons := ["loads code"] if is_code_option(name) else reasons:
            self.left_out[shown or name] = reasons[0]
        return bool(reasons)


@functools.cache
def _documentation(section: type) -> dict[str, str]:
    """The string that follows each field."""
    found = {}
    for owner in (item for item in reversed(section.__mro__) if item.__module__.startswith("vllm")):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
        for field, after in itertools.pairwise(getattr(definition, "body", ())):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                found[ast.unparse(field.target)] = str(getattr(after.value, "value", ""))
    return found


def _fields(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(kind)}


@functools.cache
def _config_classes() -> dict[str, Any]:
    modules = [module for name, module in sorted(sys.modules.items()) if name.startswith("vllm.config.")]
    return {name: item for module in modules for name, item in vars(module).items() if isinstance(item, type)}


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    """One by one, since a single name that exists only for type checkers would spoil `get_type_hints`."""
    hints = {}
    namespace = _config_classes() | vars(sys.modules[kind.__module__])
    for name, field in _fields(kind).items():
        with contextlib.suppress(Exception):
            hints[name] = eval(field.type, namespace) if isinstance(field.type, str) else field.type
    return hints


def _flags(parser: argparse.ArgumentParser) -> Iterator[tuple[argparse.Action, type | None]]:
    """vLLM titles each group of flags with the config class that they come from."""
    for group in parser._action_groups:
        owner = getattr(vllm.config, group.title or "", None)
        yield from ((action, config_class(owner)) for action in group._group_actions)


def _triton_kernels(package: Path) -> Iterator[str]:
    """Those that ask which program they are, as against the functions that kernels call."""
    for path in sorted(package.rglob("*.py")):
        if b".jit" in (source := path.read_bytes()):
            for name, body in re.findall(rb"(?ms)^@\w+\.jit\b.*?^def (\w+)(.*?)(?=^[@\w]|\Z)", source):
                if b"program_id" in body:
                    yield f"vllm/{path.relative_to(package)}:{name.decode()}"


def survey(parser: argparse.ArgumentParser) -> dict[str, Any]:
    surveyor = _Surveyor()
    for action, owner in _flags(parser):
        surveyor.add_flag(action, owner)
    surveyor.add_variables()
    space = OptionSpace(
        options=tuple(sorted(surveyor.options, key=lambda option: option.name)),
        left_out=tuple(sorted(surveyor.left_out.items())),
        guards=tuple(surveyor.source.guards()),
        architectures=tuple(sorted(ModelRegistry.get_supported_archs())),
        triton_kernels=tuple(_triton_kernels(surveyor.package)),
    )
    facts: dict[str, Any] = to_plain(space)
    return facts
