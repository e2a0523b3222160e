"""Takes tokens and passwords out of a case. Workers are offline and need none, so none can be echoed."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from vllm_harness.strategies.command_line import parse_value

REDACTED = "REDACTED"

_SECRET_NAME = re.compile(
    r"(^|_)((hf|hub|auth|access|api|bearer|session)_token|(api|access|private|account)_?keys?)$|^token$"
    r"|secret|passw|credential|authorization"
    r"|^(hf_t|hf_to|hf_tok|hf_toke|api_k|api_ke)$"  # argparse takes any unambiguous prefix
)
_SECRET_VARIABLE = re.compile(r"(_TOKEN|_KEY|_PAT|_HEADERS)$")
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{20,}|(?<=://)[^/\s@\"']+(?=@)")


@functools.lru_cache(maxsize=4096)
def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name.lstrip("-").rpartition(".")[2].replace("-", "_").lower()))


def redacted(value: Any, *, secret: bool = False) -> Any:
    """Plain data of the same shape, less what has the name or the look of a secret."""
    if isinstance(value, Mapping):
        return {key: redacted(item, secret=secret or _is_secret(str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [redacted(item, secret=secret) for item in value]
    if secret and value and value is not True:
        return REDACTED
    if not isinstance(value, str):
        return value
    if value.startswith("{") and isinstance(table := parse_value(value), dict) and redacted(table) != table:
        return json.dumps(redacted(table))
    return _SECRET_TEXT.sub(REDACTED, value)


def redacted_variables(variables: Mapping[str, str]) -> dict[str, str]:
    def is_secret(name: str, value: str) -> bool:
        is_count = value.isdigit() and len(value) < 7  # as in a limit "per token"
        return _is_secret(name) or (bool(_SECRET_VARIABLE.search(name)) and not is_count)

    return {name: redacted(value, secret=is_secret(name, value)) for name, value in variables.items()}


def redacted_words(words: Iterable[str]) -> Iterator[str]:
    secret = False
    for word in words:
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            secret = _is_secret(flag)
            yield flag + equals + redacted(value, secret=secret)
        else:
            yield redacted(word, secret=secret)
