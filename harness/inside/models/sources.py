"""The source files of an architecture. They are only read, since importing them all takes minutes."""

from __future__ import annotations

import functools
import re
import sys
from pathlib import Path
from typing import Any

from vllm_harness.inside.errors import vllm_folder

_MODEL_PACKAGES = (
    *("vllm.model_executor.models", "vllm.models"),
    *("vllm.transformers_utils.configs", "vllm.transformers_utils.processors"),
)
_IMPORT = re.compile(r"^ *from (\.*)([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_OTHER_PLATFORMS = {"amd", "xpu", "cpu", "tpu", "rocm"}


def registered() -> dict[str, Any]:
    from vllm.model_executor.models.registry import ModelRegistry

    return dict(ModelRegistry.models)


@functools.cache
def text_of(file: Path) -> str:
    return file.read_text(errors="replace")


def module_of(entry: Any) -> str:
    return str(getattr(entry, "module_name", None) or entry.model_cls.__module__)


def own_files(module: str) -> list[Path]:
    """A model may be one file, or a package."""
    file = _file_of(module)
    if file is None or file.name != "__init__.py":
        return [file] if file else []
    return [path for path in sorted(file.parent.rglob("*.py")) if not _OTHER_PLATFORMS & set(path.parts[-4:])]


def text_handling(module: str) -> list[Path]:
    """The processors that it imports, and the renderers that are named as it is."""
    renderers = Path(vllm_folder() or "", "renderers").glob(f"{module.rpartition('.')[2]}*.py")
    return [file for file in files_of(module) if file.parent.name == "processors"] + sorted(renderers)


def files_of(module: str) -> list[Path]:
    """Its own, then those of other models that they import, nearest first."""
    files = own_files(module)
    for file in files:
        files += [other for other in _imported_by(file) if other not in files]
    return files


@functools.cache
def _file_of(module: str) -> Path | None:
    package, *inner = module.split(".")
    roots = [Path(vllm_folder() or "").parent] if package == "vllm" else list(map(Path, sys.path))
    if package != "vllm" and (file := getattr(sys.modules.get(module), "__file__", None)):
        return Path(file)
    stems = (root.joinpath(package, *inner) for root in roots)
    candidates = (file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py"))
    return next(filter(Path.is_file, candidates), None)


@functools.cache
def _imported_by(file: Path) -> list[Path]:
    root = Path(vllm_folder() or "").parent
    if not file.is_relative_to(root):
        return []
    package, modules = file.relative_to(root).parts[:-1], []
    for dots, module, names in _IMPORT.findall(text_of(file)):
        whole = ".".join(filter(None, (*(package[: len(package) + 1 - len(dots)] if dots else ()), module)))
        if whole.startswith(_MODEL_PACKAGES):
            modules += [whole, *(f"{whole}.{name}" for name in re.findall(r"\b[a-z]\w+", names))]
    files = (_file_of(name) for name in modules if name not in _MODEL_PACKAGES)
    return list(dict.fromkeys(file for file in files if file and not _OTHER_PLATFORMS & set(file.parts[-4:])))
