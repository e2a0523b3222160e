"""What is made from a kernel depends on content alone, so it is kept: in memory, and between runs."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_in_memory: dict[str, Any] = {}


@functools.cache
def _own_code(pattern: str) -> str:
    return hashlib.sha256(
        b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob(pattern))))
    ).hexdigest()


def remembered(key: str, make: Callable[[], T], made_by: str = "*.py") -> T:
    """Our own files that `made_by` matches decide what is stored, so they are part of the key."""
    if key not in _in_memory:
        name = hashlib.sha256(f"{_own_code(made_by)} {key}".encode()).hexdigest()[:32]
        path = Path(os.environ.get("TRITON_CACHE_DIR", "."), "software-gpu", name)
        with contextlib.suppress(FileNotFoundError, zlib.error):  # zlib's checksum tells a damaged entry
            _in_memory[key] = pickle.loads(zlib.decompress(path.read_bytes()))
        if key not in _in_memory:
            _in_memory[key] = make()
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(f".{uuid.uuid4().hex}")
            partial.write_bytes(zlib.compress(pickle.dumps(_in_memory[key]), 1))
            partial.replace(path)
    found: T = _in_memory[key]
    return found
