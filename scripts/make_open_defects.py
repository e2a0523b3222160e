"""Rewrites docs/open-defects.md from golden/known.toml."""

import shlex
from pathlib import Path

from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.records.finding import FindingId, severity_of
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.targets.target import PINNED_RELEASE

PAGE = Path(__file__).parents[1] / "docs" / "open-defects.md"
UPSTREAM = "https://github.com/vllm-project/vllm/issues"
INTRODUCTION = f"""\
# Open defects of vLLM

Each row is one root cause that shows on vLLM {PINNED_RELEASE}. Most have never run on a real GPU: see
[what has](gpu.md#what-has-run-on-a-gpu). The grouping, and who can be hit, are model-labelled. In an audit of
50 entries, also model-labelled, 9 were likely to be met by a user, 24 rarely, and 17 practically never.

[golden/known.toml](../golden/known.toml) has each id's case, and `vllm-harness check` replays them all.
`python scripts/make_open_defects.py` makes this page from it.
"""
TITLES = {
    "wrong-output": "Wrong output",
    "serving": "It dies or hangs while serving",
    "start": "A supported set-up cannot start",
    "late-refusal": "An invalid command is refused late",
    "rough-edge": "Rough edges",
    "made-up": "They need a config that no published model has",
    "unreachable": "No caller in vLLM can reach them",
}
SEEN_ON = {"kernels": "Triton's interpreter or compiler", "scheduler": "The shadow worker"}


def try_command(case):
    """None if the case holds something that a command line cannot say."""
    if not isinstance(case, EngineCase) or not {case.model, case.draft or case.model} <= set(PROFILES):
        return None
    sayable = ("model", "draft", "options", "arguments", "env", "gpu", "gpus", "upto")
    if case != EngineCase(**{name: getattr(case, name) for name in sayable}):
        return None
    plain = EngineCase()
    words = ["vllm-harness", "try", "--upto", case.upto]
    words += ["--gpu", case.gpu] if case.gpu != plain.gpu else []
    words += ["--gpus", str(case.gpus)] if case.gpus != plain.gpus else []
    words += [word for name, value in case.env.items() for word in ("--env", f"{name}={value}")]
    return shlex.join([*words, "--", *case.serve_words(case.model, case.draft)])


def group_of(entry):
    severity = severity_of(FindingId.parse(entry.id).kind, entry.severity)
    if not entry.reachable or entry.made_up:
        return "made-up" if entry.made_up else "unreachable"
    return entry.outage if severity == "outage" else severity


def row(entry, others):
    numbers = sorted({number for item in (entry, *others) for number in item.upstream})
    links = " ".join(f"[#{number}]({UPSTREAM}/{number})" for number in numbers)
    command = try_command(entry.case)
    cells = [
        ", ".join(f"`{item.id}`" for item in (entry, *others)),
        f"{entry.reason} {links}",
        entry.affects,
        f"`{command}`" if command and len(command) < 200 else SEEN_ON.get(entry.suite, "The software GPU"),
    ]
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def render(known):
    known = [entry for entry in known if not entry.before]
    groups = {name: [] for name in TITLES}
    for entry in sorted((entry for entry in known if not entry.same_as), key=lambda entry: entry.id):
        groups[group_of(entry)].append(row(entry, [item for item in known if item.same_as == entry.id]))
    parts = [INTRODUCTION.strip()]
    for name, rows in groups.items():
        table = "\n".join(["| Ids | What | Who can be hit | How it is seen |", "|---|---|---|---|", *rows])
        parts += [f"## {TITLES[name]} ({len(rows)})", table] if rows else []
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(read_known(built_in_list()).finding))
