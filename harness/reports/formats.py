"""The report files that a command can write. Each name is also its option."""

from __future__ import annotations

from collections.abc import Callable

from vllm_harness.records.report import Report
from vllm_harness.reports.annotations import render_annotations, render_sarif
from vllm_harness.reports.html import render_html
from vllm_harness.reports.json_report import render_json
from vllm_harness.reports.junit import render_junit
from vllm_harness.reports.markdown import render_markdown

RENDERERS: dict[str, Callable[[Report], str]] = {
    "json": render_json,
    "junit": render_junit,
    "markdown": render_markdown,
    "html": render_html,
    "sarif": render_sarif,
    "annotations": render_annotations,
}
