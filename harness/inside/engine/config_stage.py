"""The `config` stage: `vllm serve` up to the point where it has an engine config."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import json
import pickle
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from vllm_harness.gpu.errors import Unsupported
from vllm_harness.gpu.patching import replace, replace_present
from vllm_harness.inside.engine.model_folders import write_folders
from vllm_harness.strategies.command_line import nested
from vllm_harness.strategies.engine.case import EngineCase


class UsageError(Exception):
    """The argument parser refused the command line."""


class _ServerWouldStart(BaseException):
    def __init__(self, config: Any = None) -> None:
        self.config = config  # if the command has built it by then


def _stop_before_serving(*_: Any, **__: Any) -> NoReturn:
    raise _ServerWouldStart


def _stop_before_headless_engines(*_: Any, **__: Any) -> NoReturn:
    from vllm.config import VllmConfig

    callers_values = sys._getframe(1).f_locals.values()
    raise _ServerWouldStart(next((value for value in callers_values if isinstance(value, VllmConfig)), None))


def _raise_usage_error(message: str) -> NoReturn:
    raise UsageError(message)


def _refuse_to_exit(*_: Any, **__: Any) -> NoReturn:
    raise Unsupported("the command prints something and exits")


class ServeCommand:
    def __init__(self) -> None:
        from vllm.entrypoints.cli import serve
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        self._command = serve.ServeSubcommand()
        self._root = FlexibleArgumentParser(prog="vllm")
        self.parser = self._command.subparser_init(self._root.add_subparsers(dest="subparser"))
        for parser in (self._root, self.parser):
            parser.error, parser.exit = _raise_usage_error, _refuse_to_exit
        # vLLM changes these objects in place, which a real command, parsing once, never notices.
        self._mutable_defaults = {
            action.dest: (action.default, pickle.dumps(action.default))
            for action in self.parser._actions
            if not isinstance(action.default, str | int | float | enum.Enum | type | None)
        }
        servers = ("run_server", "run_multi_api_server", "run_dp_supervisor")
        replace_present(serve, dict.fromkeys(servers, _stop_before_serving))
        replace(serve.uvloop, "run", _stop_before_serving)
        # A headless start builds and checks its own config, then sets signal handlers and starts processes.
        replace(serve, "signal", SimpleNamespace(**vars(signal) | {"signal": _stop_before_headless_engines}))
        launchers = ("CoreEngineProcManager", "MultiprocExecutor")
        replace_present(serve, dict.fromkeys(launchers, _stop_before_headless_engines))

    def engine_config(self, case: EngineCase) -> Any:
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext

        model, draft = write_folders(case)
        self.adapters: list[Any] = []  # of --lora-modules
        if case.via == "python":
            arguments, headless = AsyncEngineArgs(model=model, **self._keywords(case, draft)), False
        else:
            parsed = self._parse(case, model, draft)
            self.adapters = parsed.lora_modules or []
            if (config := self._run_command(parsed)) is not None:
                return config
            arguments, headless = AsyncEngineArgs.from_cli_args(parsed), parsed.headless
        return arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER, headless=headless)

    def server_options(self, case: EngineCase) -> list[str]:
        """Return the case's options that never reach the engine."""
        from vllm.engine.arg_utils import AsyncEngineArgs

        fields, actions = (
            {field.name for field in dataclasses.fields(AsyncEngineArgs)},
            self.parser._option_string_actions,
        )
        flags = {name: f"--{name.partition('.')[0].replace('_', '-')}" for name in case.option_names()}
        return [name for name, flag in flags.items() if flag in actions and actions[flag].dest not in fields]

    def _parse(self, case: EngineCase, model: str, draft: str) -> argparse.Namespace:
        text, words = case.yaml, case.serve_words(model, draft)
        if case.via == "yaml":
            import yaml

            text, words = yaml.safe_dump(nested(case.all_options(draft))), [model, *case.arguments]
        if text:
            Path("serve.yaml").write_text(text)
            words += ["--config", "serve.yaml"]
        parsed: argparse.Namespace = self._root.parse_args(["serve", *words])
        for name, (default, pickled) in self._mutable_defaults.items():
            if getattr(parsed, name, None) is default:
                setattr(parsed, name, pickle.loads(pickled))
        return parsed

    def _run_command(self, parsed: argparse.Namespace) -> Any:
        """The engine config, if the command builds one before it starts any process."""
        self._command.validate(parsed)
        try:
            self._command.cmd(parsed)
        except _ServerWouldStart as start:
            return start.config
        raise Unsupported("`vllm serve` returned without starting a server")

    def _keywords(self, case: EngineCase, draft: str) -> dict[str, Any]:
        from vllm.engine.arg_utils import AsyncEngineArgs

        fields = {field.name for field in dataclasses.fields(AsyncEngineArgs)}
        keywords = {}
        for flag, value in nested(case.all_options(draft)).items():
            action = self.parser._option_string_actions.get(f"--{flag}")
            if action is None or action.dest not in fields:
                raise Unsupported("an option has no counterpart in the Python API")
            if action.nargs in ("+", "*") and not isinstance(value, list | dict):
                value = [value]  # as the flag would have it
            # A JSON flag stands for a config object, which Python callers build with the same keys.
            keywords[action.dest] = action.type(json.dumps(value)) if isinstance(value, dict) else value
        return keywords
