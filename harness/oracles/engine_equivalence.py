"""The `inconsistent` oracle: two ways of saying the same thing must agree."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.strategies.engine_case import EngineCase

_REPEAT_ONE_IN = 16
# What `vllm serve` fills in, and the Python API leaves to its caller.
_SERVER_SETTINGS = ("parallel_config._api_process", "logging_config.")


def inconsistent(trial: Trial[EngineCase]) -> Iterator[Violation]:
    case = trial.case
    if case.via != "flags":
        twin, relation = case.replace(via="flags"), f"through {case.via} than through flags"
        where = (
            "vllm/utils/argparse_utils.py:load_config_file"
            if case.via == "yaml"
            else "vllm/engine/arg_utils.py:EngineArgs"
        )
    elif case.defaults:
        twin, relation, where = (
            case.replace(defaults={}),
            "with its default stated than without",
            "vllm/engine/arg_utils.py:EngineArgs",
        )
    elif case.upto == "config" and zlib.crc32(case.key().encode()) % _REPEAT_ONE_IN == 0:
        twin, relation, where = case, "a second time", "vllm/config/vllm.py:VllmConfig"
    else:
        return
    other = trial.run(twin)
    if _comparable(case, other) and (difference := _difference(trial.outcome, other)):
        name, detail = difference
        yield Violation(
            "inconsistent", where, f"{relation}: {name}", f"the result is different {relation}: {detail}"
        )


def _comparable(case: EngineCase, twin: Outcome) -> bool:
    """The Python API has no parser and no server, so it cannot be expected to share their refusals."""
    if twin.verdict == "unsupported":
        return False
    by_front_end = twin.error is not None and (
        twin.error.exception == "UsageError" or "entrypoints/" in twin.error.file
    )
    return not (case.via == "python" and by_front_end)


def _difference(own: Outcome, twin: Outcome) -> tuple[str, str] | None:
    """What differs, free of values, and then in full."""
    if own.verdict != twin.verdict:
        failed = own if own.error else twin
        cause = failed.error.template if failed.error else ""
        return (
            f"{own.verdict}, not {twin.verdict}: {cause}",
            f"{own.verdict}, not {twin.verdict}: {failed.message}",
        )
    ours, theirs = own.facts.get("settings", {}), twin.facts.get("settings", {})
    for name in ours:
        if name in theirs and ours[name] != theirs[name] and not name.startswith(_SERVER_SETTINGS):
            return name, f"{name} is {ours[name]!r}, not {theirs[name]!r}"
    return None
