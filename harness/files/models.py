"""From what a user types as MODEL to a name and a config.json."""

from __future__ import annotations

import os
import re
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.files.reading import MAX_BYTES, read_json
from vllm_harness.strategies.engine.profiles import PROFILES, Config

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def read_model(model: str) -> tuple[str, Config]:
    """A profile's name with no config, or a name that is no profile's with the whole config."""
    path = Path(model).expanduser()
    if path.is_file() or (path / "config.json").exists():
        file = path if path.is_file() else path / "config.json"
        name, config = file.absolute().parent.name, read_json(file)
    elif model in PROFILES:
        return model, {}
    elif path.is_dir():
        raise HarnessError(f"{model} holds no config.json")
    elif _HUB_ID.fullmatch(model):
        name, config = model, _download(model)
    else:
        raise HarnessError(
            f"the model {model!r} is not a folder with a config.json, "
            f"a Hub id or a profile ({', '.join(PROFILES)})"
        )
    if not config:
        raise HarnessError(f"the config.json of {model} is empty")
    return (f"{name}-folder" if name in PROFILES or not name else name), config


def _download(repository: str) -> Config:
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    failure = f"{repository} is no local folder, and its config.json cannot be downloaded"
    if os.environ.get("HF_HUB_OFFLINE", "0").lower() in ("1", "true", "yes", "on"):
        raise HarnessError(f"{failure}: HF_HUB_OFFLINE is set")
    request = urllib.request.Request(f"{endpoint}/{repository}/resolve/main/config.json")
    if token := os.environ.get("HF_TOKEN"):
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            content = response.read(MAX_BYTES + 1)
    except urllib.error.HTTPError as error:
        hint = "; check its name, and set HF_TOKEN if it is gated" if error.code in (401, 403, 404) else ""
        raise HarnessError(f"{failure}: HTTP {error.code}{hint}") from None
    except OSError as error:
        raise HarnessError(f"{failure}: {getattr(error, 'reason', error)}") from None
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.json")
        file.write_bytes(content)
        return read_json(file)
