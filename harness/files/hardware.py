"""Hardware records: what a real GPU did with each of some engine cases, as JSON lines."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vllm_harness.errors import HarnessError
from vllm_harness.files.reading import FORMAT, decode, read_json_lines, versioned
from vllm_harness.files.writing import write_atomically
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.plain import Table, to_plain

Result = Literal["served", "wrong-output", "died", "refused"]


@dataclass(frozen=True)
class HardwareRow:
    result: Result
    case: EngineCase
    gpu: str
    vllm: str
    n: int = -1  # a name for the row; its line by default
    error: str = ""  # the start of the message, or a part of it
    where: str = ""  # the function of vLLM that raised


def write_hardware_rows(path: Path, rows: Iterable[HardwareRow]) -> None:
    write_atomically(path, "".join(json.dumps({"format": FORMAT, **to_plain(row)}) + "\n" for row in rows))


def read_hardware_rows(path: Path) -> list[HardwareRow]:
    rows = []
    for line, data in read_json_lines(path).items():
        stated: Table = {key: value for key, value in data.items() if value is not None}
        row = decode(HardwareRow, versioned(path, {"format": FORMAT} | stated), path, place := f"line {line}")
        try:
            case = row.case.replace(gpu=row.gpu)
        except ValueError as error:
            raise HarnessError(f"{path}: {place}: {error}") from None
        rows.append(dataclasses.replace(row, case=case, n=row.n if row.n >= 0 else line))
    if not rows:
        raise HarnessError(f"{path} holds no rows, so there is nothing to compare")
    return rows
