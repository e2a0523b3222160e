"""Rewrites docs/open-defects.md from golden/known.toml and defects/leading.toml."""

import re
import shlex
import tomllib
from pathlib import Path

from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.records.finding import FindingId, severity_of
from vllm_harness.reports import findings
from vllm_harness.reports.findings import TITLES
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.targets.target import PINNED_RELEASE

PAGE = Path(__file__).parents[1] / "docs" / "open-defects.md"
LEADING = tomllib.loads((PAGE.parents[1] / "defects/leading.toml").read_text())["defect"]
UPSTREAM = "https://github.com/vllm-project/vllm/issues"
INTRODUCTION = f"""\
# Open defects of vLLM

These are root causes that show on vLLM {PINNED_RELEASE}. Most have never run on a real GPU: see
[what has](gpu.md#what-has-run-on-a-gpu). The grouping, and who can be hit, are model-labelled. In an audit of
50 entries, also model-labelled, 9 were likely to be met by a user, 24 rarely, and 17 practically never.

[golden/known.toml](../golden/known.toml) has each id's case, and `vllm-harness check` replays them all.
`python scripts/make_open_defects.py` makes this page.
"""
LEADING_INTRODUCTION = """\
## The ten that matter most

Each is ready to file. Its script needs only vLLM and the GPU that it names. `nox -s defects` runs each script
under [`exec`](exec.md): it fails, and it passes with [the proposed edit](../defects/leading.toml). The edits
were tested in no other way. The scripts make tiny models, so the published ones were not run. Upstream was
searched in an index of its issues and pull requests that may lack the last few months.
"""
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
    return findings.group_of(severity_of(FindingId.parse(entry.id).kind, entry.severity), entry)


def linked(text):
    return re.sub(r"\b\d{5}\b", lambda number: f"[#{number[0]}]({UPSTREAM}/{number[0]})", text)


def ids_of(entry, known):
    return ", ".join(
        f"`{item.id}`" for item in (entry, *(item for item in known if item.same_as == entry.id))
    )


def row(entry, known):
    numbers = {number for item in known if entry.id in (item.id, item.same_as) for number in item.upstream}
    command = try_command(entry.case)
    cells = [
        TITLES[group_of(entry)],
        f"{entry.reason} {linked(' '.join(map(str, sorted(numbers))))}",
        entry.affects,
        f"`{command}`" if command and len(command) < 200 else SEEN_ON.get(entry.suite, "The software GPU"),
        ids_of(entry, known),
    ]
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def section(number, defect, entry, known):
    hardware = [f"--gpu {defect['gpu']}"] if "gpu" in defect else []
    hardware += [f"--gpus {defect['gpus']}"] if "gpus" in defect else []
    script = f"defects/{defect['script']}"
    command = " ".join(["vllm-harness exec", *hardware, "-- python", script])
    items = {
        "Where": f"`{defect['place']}`",
        "What happens": defect["result"],
        "Model": defect["model"],
        "Seen on": defect["seen"],
        "Reproduction": f"[{defect['script']}](../{script}), or `{command}`",
        "Fix": defect["fix"],
        "Upstream": linked(defect["upstream"]),
        "Ids": ids_of(entry, known),
    }
    lines = (f"- **{name}:** {text}" for name, text in items.items())
    return "\n".join([f"### {number}. {defect['title']}", "", entry.reason, "", *lines])


def render(known, leading=()):
    known = [entry for entry in known if not entry.before]
    causes = {entry.id: entry for entry in known if not entry.same_as}
    groups = [group_of(entry) for entry in causes.values()]
    counts = [f"| {title} | {groups.count(name)} |" for name, title in TITLES.items() if name in groups]
    sections = [section(at, item, causes.pop(item["id"]), known) for at, item in enumerate(leading, 1)]
    rest = sorted(causes.values(), key=lambda entry: (list(TITLES).index(group_of(entry)), entry.id))
    rows = [row(entry, known) for entry in rest]
    parts = [
        INTRODUCTION.strip(),
        "\n".join(["| Kind | Causes |", "|---|---|", *counts]),
        LEADING_INTRODUCTION.strip(),
        *sections,
        "## The rest",
        "\n".join(
            ["| Kind | What | Who can be hit | How it is seen | Ids |", "|---|---|---|---|---|", *rows]
        ),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(read_known(built_in_list()).finding, LEADING))
