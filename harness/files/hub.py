"""Reads the small files of a model on the Hub, through huggingface_hub and its cache."""

from __future__ import annotations

import re
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.strategies.engine.carried import MOST_BYTES

_ANY_MODEL_HAS = ("config.json", "params.json", "tokenizer_config.json")  # one of these
_ADVICE = "; check its name, and if it is gated, run `hf auth login` or set HF_TOKEN"


class Repository:
    def __init__(self, name: str, revision: str = "main", token: str = "") -> None:
        """With no `token`, it is that of HF_TOKEN or of `hf auth login`."""
        # Here, since few commands need it.
        import huggingface_hub
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
        token = token.strip() or huggingface_hub.get_token() or ""
        if not re.fullmatch(r"[!-~]*", token):  # the error of an HTTP library would show it
            raise HarnessError("the token for the Hub holds a space or a character that no token has")
        self._name, self._revision = name, revision
        self._api = huggingface_hub.HfApi(token=token or False)
        self._cached: Path | None = None

    def names(self) -> list[str]:
        """List every file. With no way to the Hub, those in the local cache, as vLLM would."""
        try:
            listing = self._api.model_info(self._name, revision=self._revision, timeout=60)
            return [file.rfilename for file in listing.siblings]
        except Exception as error:
            self._cached = None if _status(error) else self._snapshot()
            if self._cached is None:
                raise self._failure("list of files", error) from None
        return [str(path.relative_to(self._cached)) for path in self._cached.rglob("*") if path.is_file()]

    def read(self, file: str) -> bytes:
        """`file` is one of `names`."""
        try:
            path = (
                self._cached / file
                if self._cached
                else Path(self._api.hf_hub_download(self._name, file, revision=self._revision))
            )
            with path.open("rb") as stream:
                return stream.read(MOST_BYTES + 1)
        except Exception as error:
            raise self._failure(file, error) from None

    def read_start(self, file: str, count: int) -> tuple[int, bytes]:
        """Return a file's size and its first bytes, and download no more of it."""
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        try:
            if self._cached:
                with (path := self._cached / file).open("rb") as stream:
                    return path.stat().st_size, stream.read(count)
            url = hf_hub_url(self._name, file, revision=self._revision, endpoint=self._api.endpoint)
            headers = build_hf_headers(token=self._api.token) | {"range": f"bytes=0-{count - 1}"}
            with get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=60
            ) as reply:
                reply.raise_for_status()
                # A mirror may ignore the range, and send the whole file.
                size = (
                    reply.headers.get("content-range", "").rpartition("/")[2]
                    or reply.headers["content-length"]
                )
                return int(size), next(reply.iter_bytes(count), b"")
        except Exception as error:
            advice = "With --load-format dummy, its weights are not looked at"
            raise HarnessError(f"{self._failure(file, error)}. {advice}") from None

    def download(self, patterns: list[str]) -> Path:
        """Return the folder in the Hub's cache that then has the files."""
        try:
            return Path(
                self._api.snapshot_download(
                    self._name, revision=self._revision, allow_patterns=patterns, ignore_patterns="*/*"
                )
            )
        except Exception as error:
            raise self._failure("checkpoint", error) from None

    def _snapshot(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = (try_to_load_from_cache(self._name, name, revision=self._revision) for name in _ANY_MODEL_HAS)
        return next((Path(path).parent for path in found if isinstance(path, str)), None)

    def _failure(self, what: str, error: Exception) -> HarnessError:
        status = _status(error) or _status(error.__cause__)
        cause = f"HTTP {status}" if status else " ".join(str(error).split())[:300] or type(error).__name__
        advice = _ADVICE if status in (401, 403, 404) else "; try again later" if status else ""
        return HarnessError(
            f"{self._name} is no local folder, and its {what} cannot be downloaded: {cause}{advice}"
        )


def _status(error: BaseException | None) -> int:
    return getattr(getattr(error, "response", None), "status_code", 0)
