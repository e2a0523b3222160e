"""The one place that reads users' JSON, TOML and YAML: any common encoding, within limits, or an error."""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from vllm_harness.errors import HarnessError
from vllm_harness.strategies.command_line import Options
from vllm_harness.strategies.plain import DataError, Json, Table, from_plain

T = TypeVar("T")

FORMAT = 1
FINDINGS_FORMAT = 2  # of files that hold ids of findings, which format 1 had only in three parts
MAX_BYTES = 32 << 20
MAX_YAML_BYTES = 256 << 10  # its parser is a hundred times slower
MAX_DEPTH = 40
TOML_NULL = {"$null": True}  # TOML has no null, and a config.json may hold some
MAX_VALUES = 2_000_000  # a few lines of YAML aliases can stand for billions

_OVERLONG_TOML_KEY = re.compile(
    rf"""^[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}""", re.MULTILINE
)


def read_text(path: Path, limit: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(limit + 1)
    except OSError as error:
        raise HarnessError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > limit:
        size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise HarnessError(f"{path}: larger than the limit of {size}")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise HarnessError(f"{path}: line {line} is not valid UTF-8; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Table:
    return _read_table(path, "JSON", lambda text: json.loads(text, object_pairs_hook=_without_conflicts))


def read_json_lines(path: Path) -> dict[int, Table]:
    """By the number of the line."""

    def parse(text: str) -> object:
        rows = {}
        for number, line in enumerate(text.split("\n"), 1):
            try:
                rows[number] = json.loads(line, object_pairs_hook=_without_conflicts) if line.strip() else {}
            except ValueError as error:
                raise ValueError(f"line {number}: {getattr(error, 'msg', error)}") from None
            if not isinstance(rows[number], dict):
                raise ValueError(f"line {number} is not an object")
        return rows

    return {
        int(number): row
        for number, row in _read_table(path, "JSON lines", parse).items()
        if row and isinstance(row, dict)
    }


def read_toml(path: Path) -> Table:
    def parse(text: str) -> object:
        if _OVERLONG_TOML_KEY.search(text):  # tomllib takes quadratic time and memory over one
            raise RecursionError
        return tomllib.loads(text)

    return {key: _with_nulls(item) for key, item in _read_table(path, "TOML", parse).items()}


def read_yaml(path: Path) -> Options:
    import yaml  # here, since few commands need it

    def parse(text: str) -> object:
        try:
            return yaml.safe_load(text)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            raise ValueError(f"{error.problem}: line {mark.line + 1} column {mark.column + 1}") from None
        except yaml.YAMLError as error:
            raise ValueError(" ".join(str(error).split())) from None

    return _read_table(path, "YAML", parse, MAX_YAML_BYTES)


def versioned(path: Path, data: Table, newest: int = FORMAT) -> Table:
    """`data` without its `format` key, once that is known to be one that this release reads."""
    version = data.get("format")
    if isinstance(version, bool) or not isinstance(version, int) or version < 1:
        found = "is missing" if version is None else f"is {version!r:.40}"
        raise HarnessError(f"{path}: the key 'format' {found}; it should be the number {newest}")
    if version > newest:
        raise HarnessError(
            f"{path}: format {version} is newer than {newest}; upgrade vllm-harness to read it"
        )
    return {key: value for key, value in data.items() if key != "format"}


def decode(kind: type[T], data: object, path: Path, place: str = "") -> T:
    try:
        return from_plain(kind, data, place)
    except DataError as error:
        raise HarnessError(f"{path}: {error}") from None


def _read_table(path: Path, language: str, parse: Callable[[str], object], limit: int = MAX_BYTES) -> Table:
    too_deep = HarnessError(f"{path}: nested deeper than the limit of {MAX_DEPTH} levels")
    text = read_text(path, limit)
    try:
        data = parse(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        unseen = "; it has no-break spaces, which only look like spaces" if "\xa0" in text else ""
        raise HarnessError(f"{path}: not valid {language}: {error}{unseen}") from None
    if not isinstance(data, dict):
        raise HarnessError(f"{path}: expected a {language} object at the top, got {data!r:.40}")
    level: list[Collection[object]] = [data]
    values = 0
    for _ in range(MAX_DEPTH):
        if (values := values + sum(map(len, level))) > MAX_VALUES:
            raise HarnessError(f"{path}: holds more than the limit of {MAX_VALUES:,} values")
        children = (item for node in level for item in (node.values() if isinstance(node, dict) else node))
        level = [item for item in children if isinstance(item, dict | list | tuple)]
    if level:
        raise too_deep
    return data


def _with_nulls(value: Json) -> Json:
    if isinstance(value, dict):
        return None if value == TOML_NULL else {key: _with_nulls(item) for key, item in value.items()}
    return [_with_nulls(item) for item in value] if isinstance(value, list) else value


def _without_conflicts(pairs: list[tuple[str, Json]]) -> Table:
    table: Table = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f"the key {key!r} is given twice, with different values")
        table[key] = value
    return table
