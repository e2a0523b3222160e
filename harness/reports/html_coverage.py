"""The parts of the HTML page that show what a run covered, from the notes of its suites."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vllm_harness.reports.elements import Html, folded, table, tag
from vllm_harness.reports.text import plural
from vllm_harness.strategies.gpus import GPUS

Notes = Mapping[str, Any]
_TELLING_FIRST = ("wrong", "crashed", "accepted", "refused", "unsupported")


def matrix_section(notes: Notes) -> Iterator[Html]:
    if not (entries := notes.get("matrix")):
        return
    cells: dict[tuple[str, str], dict[str, dict[str, int]]] = collections.defaultdict(dict)
    for entry in entries:
        cells[entry["backend"], entry["cache_dtype"]][entry["gpu"]] = entry["verdicts"]
    gpus = [name for name in GPUS if any(name in row for row in cells.values())]
    rows = (
        [tag("td", backend), tag("td", cache), *(_matrix_cell(row.get(gpu, {})) for gpu in gpus)]
        for (backend, cache), row in sorted(cells.items())
    )
    yield tag(
        "section",
        tag("h2", "GPU, backend and cache dtype"),
        tag("p", "Verdicts of the cases that got past the config stage. An empty cell was not tried."),
        table(["Backend", "Cache dtype", *gpus], rows, class_="matrix"),
        id="matrix",
    )


def architectures_section(notes: Notes) -> Iterator[Html]:
    if not (entries := notes.get("architectures")):
        return
    stages = ("config", "build", "serve", "run")
    rows = (
        [
            tag("td", entry["name"]),
            *(tag("td", entry[stage], class_=entry[stage]) for stage in stages),
            tag("td", entry["cause"]),
        ]
        for entry in entries
    )
    yield tag(
        "section",
        tag("h2", "Architectures"),
        tag("p", "How far each got with a derived config. At run, it is compared with transformers."),
        table(["Architecture", *stages, "Cause"], rows),
        id="architectures",
    )


def guards_section(notes: Notes) -> Iterator[Html]:
    if not (guards := notes.get("guards")):
        return
    by_file: dict[str, list[Notes]] = collections.defaultdict(list)
    for guard in guards:
        by_file[guard["file"]].append(guard)
    fired = sum(guard["fired"] for guard in guards)
    yield tag(
        "section",
        tag("h2", "Guard coverage"),
        tag("p", f"{fired} of {len(guards)} raise and assert statements of vLLM's validation fired."),
        table(["File", "Fired", ""], (_guard_row(file, own) for file, own in sorted(by_file.items()))),
        id="guards",
    )


def kernel_section(notes: Notes) -> Iterator[Html]:
    if not (cases := notes.get("cases_by_kernel")):
        return
    passing, failing = notes.get("nearest_miss_by_kernel", {}), notes.get("largest_fault_by_kernel", {})
    rows = (
        [
            tag("td", kernel),
            tag("td", f"{count:,}", class_="number"),
            tag(
                "td",
                [_bar(passing[kernel]), f" {passing[kernel]:.0%}"] if kernel in passing else "no allowance",
            ),
            tag("td", f"{failing[kernel]:.3g} times the allowance", class_="crashed")
            if kernel in failing
            else tag("td"),
        ]
        for kernel, count in sorted(cases.items())
    )
    yield tag(
        "section",
        tag("h2", "Kernel error against its allowance"),
        tag(
            "p",
            "The error is the distance from a float64 reference. Above 100% of the allowance, a case fails.",
        ),
        table(["Kernel", "Cases", "Worst passing case", "Worst finite failure"], rows),
        id="kernels",
    )


def _matrix_cell(verdicts: Mapping[str, int]) -> Html:
    present = [verdict for verdict in _TELLING_FIRST if verdicts.get(verdict)]
    text = "\n".join(f"{verdicts[verdict]} {verdict}" for verdict in present)
    return tag("td", text, class_=present[0]) if present else tag("td")


def _guard_row(file: str, guards: Sequence[Notes]) -> list[Html]:
    missed = [guard for guard in guards if not guard["fired"]]
    items = (
        tag("li", tag("code", f"{guard['function']}:{guard['line']}"), f" {guard['message']}")
        for guard in missed
    )
    return [
        tag("td", tag("code", file)),
        tag(
            "td",
            _bar(1 - len(missed) / len(guards)),
            f" {len(guards) - len(missed)} of {len(guards)}",
            class_="share",
        ),
        tag(
            "td",
            folded(f"{plural(len(missed), 'guard')} not reached", tag("ul", items)) if missed else "",
            class_="rest",
        ),
    ]


def _bar(share: float) -> Html:
    return tag("span", tag("span", style=f"width: {min(share, 1):.0%}"), class_="bar")
