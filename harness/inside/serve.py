"""A worker's main loop: one JSON request a line in, one JSON reply a line out."""

from __future__ import annotations

import gc
import importlib
import json
import os
from typing import Any

from vllm_harness.inside import plugins
from vllm_harness.inside.child import Child
from vllm_harness.inside.errors import one_line
from vllm_harness.inside.handler import Handler
from vllm_harness.inside.imports import watch_imports
from vllm_harness.inside.network import confine_to_loopback
from vllm_harness.strategies.case import Case


def serve(launch: dict[str, Any]) -> None:
    requests, replies = os.fdopen(launch["requests"], "rb"), os.fdopen(launch["replies"], "wb")

    def reply(line: bytes) -> None:
        replies.write(line)
        replies.flush()

    confine_to_loopback()
    watch_imports()
    plugins.SEARCH_PATH[:] = launch["plugin_path"]
    gc.disable()  # imports make millions of objects, and none of them is garbage
    try:
        module, attribute = launch["handler"].split(":")
        handler: Handler = getattr(importlib.import_module(module), attribute)(launch["setup"])
    except BaseException as error:
        reply(json.dumps({"fatal": one_line(error)}).encode() + b"\n")
        return
    reply(b"{}\n")

    child: Child | None = None
    for line in requests:
        request = json.loads(line)
        case = Case.from_json(request["case"])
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
            child = Child(handler, inherited=(requests.fileno(), replies.fileno()))
        reply(child.run(line, request["timeout"]))
