"""Takes tokens and passwords out of a case. Workers are offline and need none, so none can be echoed."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping

from vllm_harness.strategies.command_line import parse_value
from vllm_harness.strategies.plain import Json

REDACTED = "REDACTED"

_SECRET_NAME = re.compile(
    r"(^|_)((hf|hub|auth|access|api|bearer|session)_?token|(api|access|private|account|license)_?keys?)$"
    r"|^token$|secret|passw|credential|authorization"
    r"|^(hf_t|hf_to|hf_tok|hf_toke|api_k|api_ke)$"  # argparse takes any unambiguous prefix
)
# `mask_token` and its like aside, any other token is a secret too, unless it is a count or a special word.
_OTHER_TOKEN = re.compile(
    r"^(?!(.*_)?(bos|eos|pad|unk|sep|cls|mask|image|video|audio|per)_token$)(.*_)?(token|pat)$"
)
_MODELS_TOKEN = re.compile(r"(?s)-?\d{0,6}|[<\[].*[>\]]|\W*")
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|PAT|HEADERS|AUTH|PASS|PWD)(_|\d*$)", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    r"\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{20,}|\b(?:gh[pousr]|github_pat)_\w{20,}|(?<=://)[^/\s@\"']+(?=@)"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
)
# A value with its name, inside a text: a parameter of a URL, an assignment, a flag, or a key of JSON.
_NAMED_VALUE = re.compile(
    r"""(?:[?&](?P<parameter>[\w.-]+)=|(?<![\w.-])(?P<flag>--[\w.-]+)(?:=|(?:\s|\\n?)+)"""
    r"""|(?<![\w.-])(?P<name>[A-Za-z_][\w.-]*)(?:=|["']: *))["']?(?=(?P<value>[^\s&"',;}]+))"""
)


@functools.lru_cache(maxsize=4096)
def _words(name: str) -> str:
    """ "accessToken2" as "access_token"."""
    leaf = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.strip("-\\ \t\r\n").rpartition(".")[2])
    return leaf.replace("-", "_").lower().rstrip("0123456789_")


def _is_secret(name: str, value: object = "unknown") -> bool:
    if _SECRET_NAME.search(words := _words(name)):
        return True
    return bool(_OTHER_TOKEN.search(words)) and isinstance(value, str) and not _MODELS_TOKEN.fullmatch(value)


def _is_secret_variable(name: str, value: str) -> bool:
    return _is_secret(name, value) or bool(
        _SECRET_VARIABLE.search(name) and not _MODELS_TOKEN.fullmatch(value)
    )


def redacted_text(text: str) -> str:
    """For a message or a value that may hold a whole command, a URL or a file."""
    for match in reversed(list(_NAMED_VALUE.finditer(text))):
        name, value = match["parameter"] or match["flag"] or match["name"], match["value"]
        signs_url = match["parameter"] and re.search(r"(^|_)(key|sig|signature|auth)$", _words(name))
        if signs_url or (_is_secret_variable if name.isupper() else _is_secret)(name, value):
            text = text[: match.end()] + re.sub(r"""^[^\s&"',;}]+""", REDACTED, text[match.end() :])
    return without_known_secrets(text)


def without_known_secrets(text: str) -> str:
    """By their look alone: for code, where a name such as `token` says nothing."""
    return _SECRET_TEXT.sub(REDACTED, text)


def redacted(value: Json, *, secret: bool = False) -> Json:
    """Plain data of the same shape, less what has the name or the look of a secret."""
    if isinstance(value, Mapping):
        return {
            key: redacted(item, secret=secret or _is_secret(str(key), item)) for key, item in value.items()
        }
    if isinstance(value, list):
        return [redacted(item, secret=secret) for item in value]
    if secret and value and value is not True:
        return REDACTED
    return _redacted_word(value) if isinstance(value, str) else value


def _redacted_word(value: str, *, secret: bool = False) -> str:
    if secret and value:
        return REDACTED
    if value.startswith("{") and isinstance(table := parse_value(value), dict) and redacted(table) != table:
        return json.dumps(redacted(table))
    return redacted_text(value)


def redacted_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {
        name: _redacted_word(item, secret=_is_secret_variable(name, item)) for name, item in variables.items()
    }


def redacted_words(words: Iterable[str]) -> Iterator[str]:
    flag = ""
    for word in words:
        if word.lstrip("\\ \t\r\n").startswith("-"):
            flag, equals, value = word.partition("=")
            yield redacted_text(flag) + equals + _redacted_word(value, secret=_is_secret(flag, value))
        else:
            yield _redacted_word(word, secret=_is_secret(flag, word))
