"""Options that name files. A worker has another working directory, and a replay another machine."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from vllm_harness.files.models import HUB_ID, read_bytes, read_folder, read_repository, without_secrets
from vllm_harness.strategies.command_line import parse_value
from vllm_harness.strategies.engine.carried import CARRIED_FOLDER, Files, packed

_MODELS = re.compile(r"tokenizer|hf-config-path|spec-model|speculative-config\.model")
_READ_AT_START = re.compile(
    rf"{_MODELS.pattern}|chat-template|generation-config|(default-mm-)?lora(s|-modules).*"
)
_NAMES = re.compile(r"(.*\.)?(model|served-model-name|root-path|name)")  # however much they look like a path


class NamedPaths:
    """What start-up reads is copied into `files`. Any other path that exists is made absolute."""

    def __init__(self, *, code: bool = False, token: str = "") -> None:
        self.files: Files = {}
        self._code, self._token = code, token

    def moved(self, value: Any, option: str = "") -> Any:
        if isinstance(value, dict):
            return {
                key: self.moved(item, f"{option}.{key}".lstrip(".").replace("_", "-"))
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self.moved(item, option) for item in value]
        if not isinstance(value, str):
            return value
        if isinstance(table := parse_value(value), dict):
            return value if (moved := self.moved(table, option)) == table else json.dumps(moved)
        name, equals, path = value.rpartition("=") if option == "lora-modules" else ("", "", value)
        return name + equals + self._moved_path(path, option)

    def moved_words(self, words: list[str]) -> list[str]:
        option, moved = "", []
        for word in words:
            flag, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
            option = flag.lstrip("-").replace("_", "-") or option
            moved.append(flag + equals + self.moved(value, option))
        return moved

    def _moved_path(self, text: str, option: str) -> str:
        try:
            path = Path(text).expanduser()
            exists = bool(text) and path.exists()
        except (OSError, ValueError, RuntimeError):  # such as a whole template, which is too long for a name
            return text
        if not exists:
            is_remote = _MODELS.fullmatch(option) and HUB_ID.fullmatch(text)
            return (
                self._carry(text, read_repository(text, code=self._code, token=self._token))
                if is_remote
                else text
            )
        if not _READ_AT_START.fullmatch(option):
            is_a_path = re.search(r"[/.]", text) and not _NAMES.fullmatch(option)
            return str(path.absolute()) if is_a_path else text
        if path.is_dir():
            files = read_folder(path, code=self._code, weights=option.startswith("lora-modules"))
            return self._carry(path.resolve().name, files) if files else str(path.absolute())
        return self.carry_file(path.name, without_secrets(_safe(path.name), read_bytes(path)))

    def carry_file(self, name: str, content: bytes) -> str:
        """Return the path at which vLLM finds it."""
        return f"{self._carry('file', {_safe(name): packed(content)})}/{_safe(name)}"

    def _carry(self, name: str, files: Files) -> str:
        """The folder keeps its name, from which vLLM guesses a draft's method."""
        folder = f"{hashlib.sha256(json.dumps(files).encode()).hexdigest()[:8]}/{_safe(name)}"
        self.files |= {f"{folder}/{file}": content for file, content in files.items()}
        return f"{CARRIED_FOLDER}/{folder}"


def _safe(name: str) -> str:
    return re.sub(r"[^\w.-]|^\.|^$", "_", name)[-120:]
