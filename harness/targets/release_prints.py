"""The fingerprint of each release: committed for known ones, and read from the index for later ones."""

from __future__ import annotations

import contextlib
import http.client
import json
import tarfile
import time
import urllib.request
from pathlib import Path

from vllm_harness.files.cache import cache_folder
from vllm_harness.files.writing import write_atomically
from vllm_harness.targets.fingerprints import DESCRIBING, Fingerprint, declarations_in
from vllm_harness.targets.releases import Say, resolve_alone
from vllm_harness.targets.target import release_numbers

COMMITTED = Path(__file__).with_name("release_prints.json")
_ASKED_EVERY = 24 * 3600  # seconds
_PATIENCE = 10  # seconds, for an index that may be out of reach


def release_prints() -> dict[str, Fingerprint]:
    """Return them by version, the newest first."""
    stored = json.loads(COMMITTED.read_bytes())
    with contextlib.suppress(OSError, ValueError):
        stored = json.loads(_learned().read_bytes()) | stored
    newest_first = sorted(stored, key=release_numbers, reverse=True)
    return {version: frozenset(stored[version].split()) for version in newest_first}


def learn_later_releases(say: Say) -> None:
    """Ask the package index, at most once a day. Offline, nothing is learned."""
    if _learned().exists() and time.time() - _learned().stat().st_mtime < _ASKED_EVERY:
        return
    known = release_prints()
    with contextlib.suppress(OSError, tarfile.TarError, http.client.HTTPException, EOFError):
        while entry := resolve_alone(
            f"vllm>{max(known, key=release_numbers)}", lowest=True, seconds=_PATIENCE
        ):
            say(f"Reading what vLLM {entry['version']} requires, once")
            known[entry["version"]] = (
                fingerprint_of_sdist(entry["sdist"]["url"]) if "sdist" in entry else frozenset()
            )
    write_atomically(_learned(), as_json(known), durable=False)


def fingerprint_of_sdist(url: str) -> Fingerprint:
    files = {}
    with (
        urllib.request.urlopen(url, timeout=60) as reply,
        tarfile.open(fileobj=reply, mode="r|gz") as archive,
    ):
        for member in archive:
            if DESCRIBING.fullmatch(name := member.name.partition("/")[2]) and (
                file := archive.extractfile(member)
            ):
                files[name] = file.read()
    return declarations_in(files).fingerprint()


def as_json(prints: dict[str, Fingerprint]) -> str:
    return (
        json.dumps({version: " ".join(sorted(marks)) for version, marks in prints.items()}, indent=0) + "\n"
    )


def _learned() -> Path:
    return cache_folder("release-prints") / "learned.json"
