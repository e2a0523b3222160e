"""Downloads the small files of a model on the Hub."""

from __future__ import annotations

import http.client
import json
import os
import urllib.error
import urllib.parse
import urllib.request

from vllm_harness.errors import HarnessError
from vllm_harness.strategies.engine.carried import MOST_BYTES

# Asked for one by one where a mirror lists no files.
_USUAL_FILES = (
    *("config.json", "params.json", "generation_config.json", "hf_quant_config.json", "quantize_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tekken.json", "chat_template.jinja"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
)


class Repository:
    def __init__(self, name: str, revision: str = "main") -> None:
        self._name, self._revision = name, urllib.parse.quote(revision, safe="")
        self._endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")

    def names(self) -> list[str]:
        try:
            listing = json.loads(self._get(f"api/models/{self._name}/revision/{self._revision}"))
            return [str(file["rfilename"]) for file in listing["siblings"]]
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
            return list(_USUAL_FILES)

    def read(self, file: str) -> bytes | None:
        """None if it has no such file."""
        try:
            return self._get(f"{self._name}/resolve/{self._revision}/{urllib.parse.quote(file)}")
        except urllib.error.HTTPError as error:
            if error.code == 404:
                return None
            hint = "; check its name, and set HF_TOKEN if it is gated" if error.code in (401, 403) else ""
            raise self.failure(file, f"HTTP {error.code}{hint}") from None
        except (OSError, http.client.HTTPException) as error:
            raise self.failure(file, getattr(error, "reason", error)) from None

    def failure(self, file: str, cause: object) -> HarnessError:
        return HarnessError(f"{self._name} is no local folder, and its {file} cannot be downloaded: {cause}")

    def _get(self, path: str) -> bytes:
        if os.environ.get("HF_HUB_OFFLINE", "0").lower() in ("1", "true", "yes", "on"):
            raise OSError("HF_HUB_OFFLINE is set")
        request = urllib.request.Request(f"{self._endpoint}/{path}")
        if token := os.environ.get("HF_TOKEN"):
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with urllib.request.urlopen(request, timeout=60) as response:
            content: bytes = response.read(MOST_BYTES + 1)
        return content
