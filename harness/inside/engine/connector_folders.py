"""Keeps a connector's files in the worker's scratch folder.

A user's own store must not get the KV of made-up weights, and no case may load what an earlier one stored.
"""

from __future__ import annotations

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PLACE = re.compile(r"(?!.*module)\w*(root|storage|store|disk|cache)_(dir|path)")
_EXTRA_CONFIGS = {
    "kv_transfer_config": "kv_connector_extra_config",
    "ec_transfer_config": "ec_connector_extra_config",
}


@contextlib.contextmanager
def connector_files_in_scratch(config: Any) -> Iterator[None]:
    """Use it around the engine's start. The user's values are put back, since oracles read them."""
    shutil.rmtree(scratch := Path("connector-files").absolute(), ignore_errors=True)
    with contextlib.ExitStack() as restore:
        for name, extra in _EXTRA_CONFIGS.items():
            if (transfer := getattr(config, name)) is None:
                continue
            if "Example" in repr(transfer):  # these connectors write to /tmp unless they are told otherwise
                getattr(transfer, extra).setdefault("shared_storage_path", "/tmp")
            for table, key in _places(getattr(transfer, extra)):
                restore.callback(table.__setitem__, key, table[key])
                (moved := scratch / re.sub(r"\W", "_", table[key])).parent.mkdir(exist_ok=True)
                table[key] = str(moved)
        yield


def _places(value: object) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each table, at any depth, with each of its keys that says where files go."""
    if isinstance(value, dict):
        named = [key for key, item in value.items() if item and isinstance(item, str)]
        yield from ((value, key) for key in named if _PLACE.fullmatch(key))
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _places(item)
