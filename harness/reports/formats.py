"""The report files that a command can write. Each name is also its option."""

from __future__ import annotations

from collections.abc import Callable

from vllm_harness.records.report import Report
from vllm_harness.reports.json_report import render_json

RENDERERS: dict[str, Callable[[Report], str]] = {
    "json": render_json,
}
