"""Saves each finding where its `replay` command will look for it."""

from __future__ import annotations

import dataclasses
import hashlib
import shlex
from pathlib import Path

from vllm_harness.files.cache import cache_folder
from vllm_harness.files.findings import write_finding
from vllm_harness.records.finding import Finding
from vllm_harness.runner.session import Session


def replay_command(session: Session, path: Path, *, trust: bool) -> str:
    words = ["vllm-harness", "replay", str(path), *session.target.arguments()]
    device = ["--device", "cuda"] if session.options.device == "cuda" else []
    words += [word for module in session.options.oracles for word in ("--oracles", module)]
    return shlex.join([*words, *device, *(["--trust"] if trust else [])])


def save_finding(session: Session, finding: Finding, folder: Path | None = None) -> Finding:
    """The finding with its `replay` filled in. Without a folder it goes to the cache, not the user's tree."""
    if folder:
        path = folder.absolute() / f"{finding.id}.json"
    else:  # the cache is shared between runs, where one id may stand for different cases
        digest = hashlib.sha256(finding.case.key().encode()).hexdigest()[:6]
        path = cache_folder("findings") / f"{finding.id}.{digest}.json"
    command = replay_command(session, path, trust=bool(finding.case.loads_code()))
    finding = dataclasses.replace(finding, replay=command)
    write_finding(path, finding, session.target.to_json())
    return finding
