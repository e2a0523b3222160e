"""Files that a case holds, so that it replays on a machine that lacks them."""

from __future__ import annotations

import base64
import contextlib
import re
import zlib

Files = dict[str, str]  # the packed content of each, by its relative path

CARRIED_FOLDER = "carried"  # where a worker writes the files that options name
MOST_BYTES = 64 << 20  # of one file
_LONGEST_TEXT = 32 << 10
_PACKED = "zlib+base64:"
_PATH = re.compile(r"[^./\\\0][^/\\\0]*(/[^./\\\0][^/\\\0]*)*")


def packed(content: bytes) -> str:
    """A short text stays readable."""
    if len(content) <= _LONGEST_TEXT and b"\0" not in content and not content.startswith(_PACKED.encode()):
        with contextlib.suppress(UnicodeDecodeError):
            return content.decode()
    return _PACKED + base64.b64encode(zlib.compress(content)).decode()


def is_text(content: str) -> bool:
    return not content.startswith(_PACKED)


def unpacked(text: str) -> bytes:
    if is_text(text):
        return text.encode()
    return zlib.decompressobj().decompress(base64.b64decode(text.removeprefix(_PACKED)), MOST_BYTES)


def check_paths(*tables: Files) -> None:
    for path in (path for files in tables for path in files):
        if not _PATH.fullmatch(path):
            raise ValueError(
                f"a case cannot hold the file {path!r}: it must be inside its folder, and not hidden"
            )


def code_among(*tables: Files) -> list[str]:
    """Whatever is not plainly data. A template runs in Jinja's sandbox."""
    data = re.compile(r".*\.(json|jinja|txt|model|tiktoken|safetensors|outline)|(.*/)?tokenizer\.model\.v\d+")
    return [f"the file {path}" for files in tables for path in files if not data.fullmatch(path)]
