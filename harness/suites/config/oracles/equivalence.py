"""The `inconsistent` oracle: two ways of saying the same thing must agree."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.engine.case import EngineCase

_REPEAT_ONE_IN = 16
_ARGUMENTS = "vllm/engine/arg_utils.py:EngineArgs"
_YAML_READER = "vllm/utils/argparse_utils.py:FlexibleArgumentParser.load_config_file"
# What `vllm serve` fills in, and the Python API leaves to its caller.
_SERVER_SETTINGS = ("logging_config.",)


def inconsistent(trial: Trial[EngineCase]) -> Iterator[Violation]:
    case = trial.case
    if trial.outcome.facts.get("restart_with_env"):  # its parser was built before it set that variable
        return
    if case.via != "flags":
        twin, relation = case.replace(via="flags"), f"through {case.via} than through flags"
    elif case.defaults:
        twin, relation = case.replace(defaults={}), "with a default stated than without"
    elif case.upto == "config" and zlib.crc32(case.key().encode()) % _REPEAT_ONE_IN == 0:
        twin, relation = case, "the second time"
    else:
        return
    other = trial.run(twin)
    if _comparable(case, other) and (difference := _difference(trial.outcome, other)):
        where = _YAML_READER if case.via == "yaml" else _ARGUMENTS
        message = f"the result is different {relation}: {difference}"
        yield Violation("inconsistent", where, relation, message, by_features=True)


def _comparable(case: EngineCase, twin: Outcome) -> bool:
    if twin.verdict == "unsupported":
        return False
    if case.via == "python" and twin.error:  # it has no parser and no server, nor their refusals
        by_front_end = twin.error.exception == "UsageError" or "argparse" in twin.error.file
        return not (by_front_end or "entrypoints/" in twin.error.file)
    # Any key of a section that is off by default turns it on, so there is no default to state.
    keys = (name.replace("-", "_") for name in case.defaults if "." in name)
    return all(key in twin.facts.get("settings", ()) for key in keys)


def _difference(own: Outcome, twin: Outcome) -> str | None:
    if own.verdict != twin.verdict:
        return f"{own.verdict}, not {twin.verdict}: {own.message or twin.message}"
    ours, theirs = own.facts.get("settings", {}), twin.facts.get("settings", {})
    for name in ours:
        if name in theirs and ours[name] != theirs[name] and not name.startswith(_SERVER_SETTINGS):
            return f"{name} is {ours[name]!r}, not {theirs[name]!r}"
    return None
