"""A worker's main loop: one JSON request a line in, one JSON reply a line out."""

from __future__ import annotations

import gc
import importlib
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from vllm_harness.inside import borrowed, plugins
from vllm_harness.inside.child import Child
from vllm_harness.inside.errors import one_line, vllm_folder
from vllm_harness.inside.handler import Handler
from vllm_harness.inside.imports import watch_imports
from vllm_harness.inside.network import confine_to_loopback
from vllm_harness.inside.probes import Recorder
from vllm_harness.inside.touchpoints.checking import lack, missing_touchpoints, told
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import to_plain


def serve(launch: dict[str, Any]) -> None:
    requests, replies = os.fdopen(launch["requests"], "rb"), os.fdopen(launch["replies"], "wb")

    def reply(line: bytes) -> None:
        replies.write(line)
        replies.flush()

    confine_to_loopback()
    watch_imports()
    plugins.SEARCH_PATH[:] = launch["plugin_path"]
    recorder = Recorder(launch["probes"]) if launch["probes"] else None
    missing = missing_touchpoints(Path(vllm_folder() or "vllm"), Path(launch["names"]))
    gc.disable()  # imports make millions of objects, and none of them is garbage
    try:
        module, attribute = launch["handler"].split(":")
        handler: Handler = getattr(importlib.import_module(module), attribute)(launch["setup"])
    except BaseException as error:
        causes = (one_line(error), borrowed.misfit(error), told(missing))
        reply(json.dumps({"fatal": "; ".join(filter(None, causes))}).encode() + b"\n")
        return
    reply(b"{}\n")

    child: Child | None = None
    for line in requests:
        request = json.loads(line)
        if "case" not in request:  # the controller is leaving, and another may come
            if child:
                child.kill()
            if recorder:
                recorder.controller_left()
            reply(json.dumps(_loaded()).encode() + b"\n")
            continue
        case = Case.from_json(request["case"])
        if missing and (cause := lack(missing, handler.parts(case))):
            reply(json.dumps({"outcome": to_plain(Outcome("unsupported", "config", cause))}).encode() + b"\n")
            continue
        if child and (request["fresh"] or handler.needs_fresh_child(case) or not child.alive):
            child.kill()
            child = None
        if child is None:
            try:
                handler.prepare(case)
            except BaseException as error:
                reply(json.dumps({"fatal": one_line(error)}).encode() + b"\n")
                return
            gc.freeze()  # a child's collections then neither scan nor copy the parent's pages
            if recorder:
                recorder.child_forked()
            child = Child(handler, inherited=(requests.fileno(), replies.fileno()))
        result = child.run(line, request["timeout"])
        reply(recorder.added_to(result) if recorder else result)


def _loaded() -> dict[str, list[str]]:
    """The files that this process holds a copy of, and the folders in which it looks for more."""
    # Not getattr, which makes some modules import others.
    spaces = (
        object.__getattribute__(item, "__dict__")
        for item in list(sys.modules.values())
        if isinstance(item, ModuleType)
    )
    files = {file for space in spaces if isinstance(file := space.get("__file__"), str)}
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    files.update(path.removesuffix(" (deleted)") for path in mapped if ".so" in path)
    return {"files": sorted(file for file in files if file.startswith("/")), "folders": sys.path}
