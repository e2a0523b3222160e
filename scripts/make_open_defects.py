"""Rewrites docs/open-defects.md from golden/known.toml."""

import shlex
from pathlib import Path

import tomli_w

from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.records.finding import Finding, FindingId
from vllm_harness.reports.findings import groups, is_minor
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.targets.target import PINNED_RELEASE

PAGE = Path(__file__).parents[1] / "docs" / "open-defects.md"
UPSTREAM = "https://github.com/vllm-project/vllm/issues"
INTRODUCTION = f"""\
# Open defects of vLLM

Each of these reproduces on vLLM {PINNED_RELEASE}, on the simulated GPU or Triton's interpreter.
Most have never run on a real GPU: see [what has](gpu.md#what-has-run-on-a-gpu),
and the [record of an H100](simulation.md#against-hardware).
`vllm-harness check` replays them all, and says which no longer reproduce.
`python scripts/make_open_defects.py` makes this page from [golden/known.toml](../golden/known.toml).
"""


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


def reproduction(case):
    if command := try_command(case):
        return f"```\n{command}\n```"
    try:
        return f"```toml\n{tomli_w.dumps({'case': case.to_json()})}```"
    except TypeError:  # TOML has no null
        return f"```json\n{case.key()}\n```"


def section(finding):
    links = ", ".join(f"[#{number}]({UPSTREAM}/{number})" for number in finding.upstream)
    facts = [
        f"- Who can be hit: {' '.join(finding.affects.split()) or 'not established.'}",
        f"- Upstream: {links or 'no report that we know of.'}",
    ]
    return "\n\n".join(
        [f"### `{finding.id}`", finding.reason.strip(), "\n".join(facts), reproduction(finding.case)]
    )


def row(finding):
    command = try_command(finding.case)
    links = " ".join(f"[#{number}]({UPSTREAM}/{number})" for number in finding.upstream)
    case = f"`{command.removeprefix('vllm-harness ')}`" if command and len(command) < 200 else "See the list"
    cells = [f"`{finding.id}`", f"{finding.reason} {links}".strip(), finding.affects, case]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def render(known):
    known = [entry for entry in known if not entry.before]
    entries = {entry.id: entry for entry in known}
    findings = [
        Finding(
            item.id,
            FindingId.parse(item.id).kind,
            item.suite,
            "",
            "",
            True,
            item.case,
            severity=item.severity,
            reachable=item.reachable,
        )
        for item in known
    ]
    parts = [INTRODUCTION.strip()]
    for title, members in groups(findings):
        own = [entries[finding.id] for finding in members]
        table = "\n".join(["| Id | What | Who can be hit | Case |", "|---|---|---|---|", *map(row, own)])
        parts += [f"## {title}", *([table] if is_minor(members[0]) else map(section, own))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(read_known(built_in_list()).finding))
