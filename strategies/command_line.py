"""Options as a table, to and from the words of a `vllm serve` command."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

from vllm_harness.strategies.plain import Json

Options = dict[str, Any]

_NUMBER = re.compile(r"-?\d*\.?\d+([eE][-+]?\d+)?")
_CONTINUATION = re.compile(r"\\[ \t]*\r?\n|\\ (?= *-)")
# Only so that oracles meet one spelling; vLLM's own parser still reads whatever is not listed.
_SHORT_FLAGS = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-dcp": "decode-context-parallel-size",
    "-pcp": "prefill-context-parallel-size",
    "-ep": "enable-expert-parallel",
    "-cc": "compilation-config",
    "-ac": "attention-config",
    "-sc": "speculative-config",
    "-q": "quantization",
}


def nested(options: Options) -> Options:
    """One entry a flag: "a.b" and "a.c" become one table under "a"."""
    flags: Options = {}
    for name, value in options.items():
        *parents, leaf = name.split(".")
        table = flags
        for parent in parents:
            inner = table.get(parent)
            table[parent] = table = dict(inner) if isinstance(inner, dict) else {}
        table[leaf] = value
    return flags


def to_words(options: Options) -> list[str]:
    words = []
    for name, value in nested(options).items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(_word, value)]
        elif _is_flag(_word(value)):
            words.append(f"--{name}={_word(value)}")
        else:
            words += [f"--{name}", _word(value)]
    return words


def pasted_command(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The leading NAME=VALUE words, and those after `vllm serve`, with no trace of line continuations."""
    if len(words) == 1 and re.search(r"\bvllm\s+serve\s", words[0]):
        words = shlex.split(_CONTINUATION.sub(" ", words[0]))
    rest = [part for word in words for part in _continued(word)]
    assignments = []
    while rest and (re.match(r"[A-Za-z_]\w*=", rest[0]) or rest[0] in ("env", "export", "&&", ";")):
        assignments += [word.removesuffix(";")] if "=" in (word := rest.pop(0)) else []
    return assignments, rest[2:] if [word.rpartition("/")[2] for word in rest[:2]] == [
        "vllm",
        "serve",
    ] else rest


def _continued(word: str) -> list[str]:
    """A shell leaves blanks before a flag, or as a word, where a backslash did not end its line."""
    parts = re.split(r"(?:^[\s\\]+|\\[ \t]*\r?\n\s*)(?=-|$)", word)
    return [part for part in parts if part] if len(parts) > 1 else parts


def from_words(words: Sequence[str]) -> tuple[Options, list[str]]:
    """The options, and the words that a table cannot hold without changing what vLLM would make of them."""
    groups: list[list[str]] = [[]]
    for word in words:
        groups.append([word]) if _is_flag(word) else groups[-1].append(word)
    entries = [(group, _entry(group)) for group in groups[1:]]
    whole = [name for _, (name, _) in entries if "." not in name]
    options: Options = {}
    leftover = groups[0]
    for group, (name, value) in entries:
        flag = name.split(".")[0]
        repeated = whole.count(flag) > (name == flag) or name in options
        if repeated or name.startswith("-") or name.endswith("+"):
            leftover += group
        elif name == flag and isinstance(value, dict) and value and not any("." in key for key in value):
            options |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            options[name] = value
    return options, leftover


def parse_value(word: str) -> Json:
    """A number or JSON table if writing it out again gives vLLM the same thing, else the word."""
    try:
        value = json.loads(word)
    except (ValueError, RecursionError):
        return word
    return value if isinstance(value, dict) or (_NUMBER.fullmatch(word) and str(value) == word) else word


def _entry(group: list[str]) -> tuple[str, Json]:
    spelling, equals, attached = group[0].partition("=")
    values = [attached, *group[1:]] if equals else group[1:]
    flag, dot, keys = spelling.partition(".")
    flag = flag[2:].replace("_", "-") if flag.startswith("--") else _SHORT_FLAGS.get(flag, flag)
    if dot:
        try:
            (word,) = values
            return f"{flag}.{keys}", json.loads(word)
        except (ValueError, RecursionError):
            # vLLM reads "8k" as a number in this spelling alone, so such a word must keep it.
            plain = len(values) == 1 and not values[0][:1].isdigit()
            return (f"{flag}.{keys}", values[0]) if plain else (f"-{flag}", None)
    if not values:
        return flag.removeprefix("no-"), not flag.startswith("no-")
    return flag, parse_value(values[0]) if len(values) == 1 else [parse_value(word) for word in values]


def _word(value: object) -> str:
    return json.dumps(value) if isinstance(value, dict | list) else str(value)


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not _NUMBER.fullmatch(word)
