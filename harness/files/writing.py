"""Writes that leave the old file or the new one, never half of either."""

from __future__ import annotations

import os
import tempfile
import uuid
from pathlib import Path

from vllm_harness.errors import HarnessError


def write_atomically(path: Path, content: str | bytes, *, durable: bool = True) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
            path.write_bytes(data)
        else:
            _replace(path.resolve(), data, durable)
    except OSError as error:
        raise HarnessError(f"cannot write {path}: {error.strerror}") from None


def require_writable(path: Path) -> None:
    """Before a long run. It leaves nothing behind."""
    try:
        if path.is_file() or not path.exists():
            folder = next(folder for folder in path.resolve().parents if folder.exists())
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise HarnessError(f"cannot write {path}: {error.strerror}") from None


def _replace(path: Path, data: bytes, durable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as stream:
            stream.write(data)
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
