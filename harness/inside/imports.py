"""Sees vLLM's modules fail to import. vLLM often swallows that, and quietly does without a backend."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import importlib._bootstrap as machinery
import importlib.metadata
import importlib.util
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_harness.gpu.errors import passes_on
from vllm_harness.inside.errors import chain_of, one_line, outcome_of, simulation_gap, vllm_folder, vllm_path
from vllm_harness.records.outcome import ErrorSite, ImportFailure

# Only some builds have these.
_BUILT = re.compile(r"vllm\.(_|third_party\b|vllm_flash_attn\b|.*(_C|_allocator)$)")
_failures: list[tuple[str, Exception]] = []


def watch_imports() -> None:
    hooks: Any = machinery
    load = hooks._find_and_load

    @passes_on
    def load_and_watch(name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return load(name, *args, **kwargs)
        except Exception as error:
            by_harness = "vllm_harness" in _importer()
            _failures[:] = [item for item in _failures if not (by_harness and item[1] is error)]
            if (
                name.startswith("vllm.")
                and not by_harness
                and all(item[1] is not error for item in _failures)
            ):
                _failures.append((name, error))
            raise

    hooks._find_and_load = load_and_watch


def _importer() -> str:
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return next((name for name in names if name != __name__ and "importlib" not in name), "")


@contextlib.contextmanager
def import_failures() -> Iterator[list[ImportFailure]]:
    """Yields a list that ends up with those of the block, and those from before any case."""
    earlier, found = list(_failures), list[ImportFailure]()
    try:
        yield found
    finally:
        failures = (_described(name, error) for name, error in _failures if _is_vllms_fault(name, error))
        found += {failure.module: failure for failure in failures}.values()
        _failures[:] = earlier


def _is_vllms_fault(module: str, error: Exception) -> bool:
    return not (_BUILT.match(module) or library_at_fault(error) or simulation_gap(error))


def _described(module: str, error: Exception) -> ImportFailure:
    outcome = outcome_of(error, "import")
    site = outcome.error if outcome.error and outcome.verdict != "unsupported" else None
    missing = ErrorSite(
        type(error).__name__, f"{module.replace('.', '/')}.py", "<module>", template="is gone"
    )
    return ImportFailure(module, one_line(error), dataclasses.replace(site or missing, traceback=""))


def library_at_fault(error: BaseException) -> str | None:
    """An optional library that is missing, or any that fails by itself as it loads."""
    for link in chain_of(error):
        name = getattr(link, "name", None) or "" if isinstance(link, ImportError) else ""
        if _BUILT.match(name):
            return name
        if isinstance(link, ModuleNotFoundError) and is_missing_optional(name.partition(".")[0]):
            return name.partition(".")[0]
        if library := _library_being_imported(link):
            return library
    return None


def _library_being_imported(error: BaseException) -> str | None:
    library = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if vllm_path(code.co_filename) and not module.startswith("vllm.third_party"):
            library = None
        elif code.co_name == "<module>" and not module.startswith("vllm_harness"):
            library = library or module.removeprefix("vllm.third_party.").partition(".")[0]
    return library


@functools.cache
def is_missing_optional(library: str) -> bool:
    """vLLM has an extra for it, or imports it and names it in another file too, as it does no misspelling."""
    if not library.isidentifier() or library == "vllm" or importlib.util.find_spec(library):
        return False
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        requirements = (line.replace("-", "_").lower() for line in importlib.metadata.requires("vllm") or ())
        if any(re.match(rf"{library}\b.*extra ==", line) for line in requirements):
            return True
    word = library.encode()
    sources = [text for text in map(Path.read_bytes, _sources()) if word in text]
    imports = re.compile(rb"(?m)^\s*(import|from) %s\b" % word)
    return len(sources) > 1 and any(map(imports.search, sources))


def _sources() -> Iterator[Path]:
    # Folder by folder, since an overlay's are links, which a recursive search does not follow.
    root = Path(vllm_folder() or "")
    return (
        path for entry in root.iterdir() for path in (*entry.rglob("*.py"), entry) if path.suffix == ".py"
    )
