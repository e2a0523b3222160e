"""Recognises an error that comes from a package, a file or memory that this machine lacks."""

from __future__ import annotations

import glob
import importlib.util
import re
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm_harness.gpu.cuda.status import NO_STAND_IN_TEXT
from vllm_harness.gpu.errors import Unsupported
from vllm_harness.inside.errors import chain_of, simulation_gap, vllm_path
from vllm_harness.inside.imports import library_at_fault

_HUB_ERRORS = re.compile(r"LocalEntryNotFound|OfflineModeIsEnabled|RepositoryNotFound|GatedRepo|HfHubHTTP")
# vLLM and transformers often keep only the text of such an error.
_HUB_WORDS = re.compile(
    r"Invalid repository ID or local directory|couldn't connect to '[^']*huggingface|offline mode is enabled"
    r"|Cannot find (the requested files|an appropriate cached snapshot)|gated repo"
)
_ASKS_FOR_A_PACKAGE = re.compile(r"pip install|[Pp]lease install|is not installed|requires the .* library")
_NO_NETWORK = re.compile(r"Name or service not known|name resolution|Network is unreachable")


def what_is_missing(error: BaseException) -> str:
    """Return the reason if the machine is to blame for an error, and otherwise nothing."""
    for link in chain_of(error):
        if isinstance(link, Unsupported):
            return str(link).removeprefix("unsupported: ")
        if isinstance(link, AssertionError) or type(link).__name__ == "Failed":  # the test's own verdict
            return ""
        text = " ".join(str(link).split())
        if any(_HUB_ERRORS.match(kind.__name__) for kind in type(link).__mro__) or _HUB_WORDS.search(text):
            return f"a file from the Hub is missing: {text:.200}"
        if isinstance(link, socket.gaierror) or (isinstance(link, OSError) and _NO_NETWORK.search(text)):
            return f"the test needs the network: {text:.200}"
        if NO_STAND_IN_TEXT in text:
            return f"a call to CUDA has no stand-in: {text:.200}"
        if package := _missing_package(link):
            return f"the package {package} is missing; add it with --with"
        if isinstance(link, ImportError) and _ASKS_FOR_A_PACKAGE.search(text):
            return f"a package is missing: {text:.200}"
    if isinstance(error, ImportError) and (library := library_at_fault(error)):
        return f"{library} cannot be imported here"
    return simulation_gap(error) or ""


def _missing_package(error: BaseException) -> str:
    """In vLLM's own code it must be a package that vLLM knows of, since a misspelt import is a defect."""
    name = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else ""
    if not name.isidentifier() or name in ("vllm", "tests") or importlib.util.find_spec(name):
        return ""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    importer = next((file for file in reversed(files) if "importlib" not in file), "")
    return name if not vllm_path(importer) or library_at_fault(error) else ""


def watch_hub(errors: Any, note: Callable[[str], None]) -> None:
    """Note each repository for which the Hub's client raises an error, since the caller may swallow that."""

    def watched(usual: Any) -> Any:
        def create(error: Any, *args: Any, **kwargs: Any) -> None:
            usual(error, *args, **kwargs)
            frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            names = (
                frame.f_locals.get("repo_id")
                for frame in frames
                if "/huggingface_hub/" in frame.f_code.co_filename
            )
            if repository := next((name for name in names if isinstance(name, str)), ""):
                note(repository)

        return create

    for kind in (errors.LocalEntryNotFoundError, errors.HfHubHTTPError):
        kind.__init__ = watched(kind.__init__)


def is_downloaded(repository: str) -> bool:
    from huggingface_hub import constants

    return any(
        Path(constants.HF_HUB_CACHE).glob(f"*--{glob.escape(repository.replace('/', '--'))}/snapshots/*/*")
    )
