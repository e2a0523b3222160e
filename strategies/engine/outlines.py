"""The outline of a safetensors file: its size and its header, which has each tensor's name, shape and dtype.

A case carries outlines in place of weights. A worker makes a sparse file of each for vLLM's own loader.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path

from vllm_harness.strategies.engine.carried import MOST_BYTES

OUTLINE = ".outline"  # after the name of the file that it stands for
_WORD = 8  # bytes of a size

ReadStart = Callable[[int], tuple[int, bytes]]  # from a count of bytes to the file's size, and those bytes


def outline_of(read: ReadStart) -> bytes:
    """Of a header that is no JSON object only the stated length is kept, since it may be anything at all."""
    size, start = read(_WORD)
    length = int.from_bytes(start, "little")
    if len(start) < _WORD or length >> 32:  # these bytes are no length, and may be anyone's text
        start = b"\xff" * len(start)
    header = (
        _without_notes(read(_WORD + length)[1][_WORD:])
        if length <= min(size - _WORD, MOST_BYTES - 16)
        else b""
    )
    return size.to_bytes(_WORD, "little") + start + header


def _without_notes(header: bytes) -> bytes:
    """Whoever saved the file may have put anything into its metadata, and a case is shared."""
    try:
        tensors = {name: item for name, item in json.loads(header).items() if name != "__metadata__"}
    except (ValueError, AttributeError, RecursionError):
        return b""
    return (
        json.dumps(tensors, separators=(",", ":"), ensure_ascii=False)
        .encode(errors="replace")
        .ljust(len(header))
    )


def write_outlined(path: Path, outline: bytes) -> None:
    path.write_bytes(outline[_WORD:])
    os.truncate(path, int.from_bytes(outline[:_WORD], "little"))
