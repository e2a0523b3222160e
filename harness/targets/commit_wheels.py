"""The wheels that vLLM publishes for each commit of its main branch."""

from __future__ import annotations

import http.client
import json
import os
import platform
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence

from vllm_harness.errors import HarnessError
from vllm_harness.targets.releases import Say, installed_target, is_installed, releases_folder
from vllm_harness.targets.target import Target

_INDEX = "https://wheels.vllm.ai"
_PATIENCE = 3  # seconds


def commit_wheel_target(commits: Sequence[str], say: Say) -> Target | None:
    """Return the wheel of the first commit that has one, installed in the cache. None if none can be had."""
    index = os.environ.get("VLLM_HARNESS_WHEELS") or _INDEX
    if index == "none":
        return None
    is_reachable = True
    for commit in commits:
        name, url = f"commit-{commit[:12]}", ""
        if is_reachable and not is_installed(releases_folder() / name):
            try:
                url = _wheel_url(f"{index.rstrip('/')}/{commit}/vllm/metadata.json")
            except (OSError, http.client.HTTPException):
                is_reachable = False
        if url or is_installed(releases_folder() / name):
            try:
                return installed_target(name, lambda url=url: [f"vllm @ {url}"], say)  # type: ignore[misc]
            except HarnessError as error:
                say(f"Going on without that wheel: {error}")
    return None


def _wheel_url(listing: str) -> str:
    try:
        with urllib.request.urlopen(listing, timeout=_PATIENCE) as reply:
            wheels = json.load(reply)
        ours = (
            item
            for item in wheels
            if item["package_name"] == "vllm" and platform.machine() in item["platform_tag"]
        )
        return next((urllib.parse.urljoin(listing, item["path"]) for item in ours), "")
    except (urllib.error.HTTPError, ValueError, LookupError, TypeError):  # the commit has no wheel
        return ""
