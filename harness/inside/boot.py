"""Where the target's interpreter, which has no vllm_harness, starts a worker or a process of `exec`."""

from __future__ import annotations

import importlib._bootstrap_external as bytecode_paths
import importlib.util
import json
import os
import shutil
import signal
import site
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any


class _PackageFinder:
    """Finds these packages alone: their parent folders on `sys.path` would shadow the target's own."""

    def __init__(self, folders: dict[str, str]) -> None:
        self.folders = folders

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in self.folders:
            return None
        return importlib.util.spec_from_file_location(name, Path(self.folders[name], "__init__.py"))


def _die_with_controller(lifeline: int, channels: list[int]) -> None:
    """Leave a watcher that ends this process group when the controller goes, even by SIGKILL."""
    worker = os.getpid()
    if os.fork():
        os.close(lifeline)
        return
    os.setpgid(0, 0)
    for channel in channels:
        os.close(channel)
    os.read(lifeline, 1)
    try:
        os.killpg(worker, signal.SIGKILL)
    finally:
        shutil.rmtree(Path.cwd(), ignore_errors=True)
        os._exit(0)


def _share_bytecode_between_overlays() -> None:
    """An overlay is a tree of links: key bytecode by the file linked to, so that each compiles once."""
    paths: Any = bytecode_paths
    by_path = paths.cache_from_source
    paths.cache_from_source = lambda path, *args, **kwargs: by_path(os.path.realpath(path), *args, **kwargs)


def _notice_every_edit(overlay: str) -> None:
    """Python trusts bytecode whose source has the same size and second, as a quick edit leaves it."""

    def path_stats(_loader: object, path: str) -> dict[str, float]:
        status = Path(path).stat()
        is_editable = path.startswith(overlay) and not os.path.realpath(path).startswith(sys.prefix)
        return {"mtime": status.st_ctime_ns if is_editable else status.st_mtime, "size": status.st_size}

    SourceFileLoader.path_stats = path_stats  # type: ignore[method-assign, assignment]


def _rebuild_damaged_bytecode() -> None:
    """Python checks only the header of a cached module, and fails for good on one that is cut short."""
    usual = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> Any:
        try:
            return usual(loader, name)
        except (EOFError, ValueError, TypeError, SystemError):
            Path(bytecode_paths.cache_from_source(loader.path)).unlink(missing_ok=True)
        return usual(loader, name)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


def _find_packages(launch: dict[str, Any]) -> None:
    _rebuild_damaged_bytecode()
    for folder in reversed(launch["extras"]):
        installed = list(sys.path)
        site.addsitedir(folder)  # which follows its .pth files
        sys.path[:] = [*sys.path[len(installed) :], *installed]
    if launch["overlay"]:
        _share_bytecode_between_overlays()
        _notice_every_edit(launch["overlay"])
        sys.path.insert(0, launch["overlay"])
    sys.meta_path.insert(0, _PackageFinder(launch["packages"]))

    from vllm_harness.gpu.errors import passes_on
    from vllm_harness.inside import borrowed

    passes_on(SourceFileLoader.get_code)
    borrowed.DECLARED = launch["declared"]


def main() -> None:
    launch = json.loads(Path("launch").read_text())
    _die_with_controller(launch["lifeline"], [launch["requests"], launch["replies"]])
    _find_packages(launch)

    from vllm_harness.inside.serve import serve

    serve(launch)


def start_process_of_exec(path: str) -> None:
    """Called from a .pth file. Python would only print an error there, and go on with no GPU."""
    if "vllm_harness" in sys.modules:  # Python reads the .pth files of a virtual environment twice
        return
    launch = json.loads(Path(path).read_text())
    sys.pycache_prefix = sys.pycache_prefix or launch["bytecode"]  # so that none is written beside the source
    try:
        for folder in launch["sites"]:
            site.addsitedir(folder)
        _find_packages(launch)

        from vllm_harness.inside.executing.start import start
        from vllm_harness.records.execution import ExecSetup

        start(ExecSetup(**launch["setup"]))
    except Exception as error:
        print(f"vllm-harness: cannot start the software GPU: {error}", file=sys.stderr, flush=True)
        os._exit(2)


if __name__ == "__main__":
    main()
