"""Rewrites docs/open-defects.md from golden/known.toml."""

import shlex
from pathlib import Path

import tomli_w

from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.strategies.engine_case import EngineCase
from vllm_harness.strategies.models import PROFILES
from vllm_harness.suites.registry import SEARCH_SUITES
from vllm_harness.targets.target import PINNED_RELEASE

PAGE = Path(__file__).parents[1] / "docs" / "open-defects.md"
UPSTREAM = "https://github.com/vllm-project/vllm/issues"
INTRODUCTION = f"""\
# Open defects of vLLM

Each of these reproduces on vLLM {PINNED_RELEASE}, on the simulated GPU or Triton's interpreter.
Only the kernel findings have [run on a real GPU](gpu.md#what-has-run-on-a-gpu).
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


def render(findings):
    parts = [INTRODUCTION.strip()]
    for suite in SEARCH_SUITES:
        if own := sorted((item for item in findings if item.suite == suite), key=lambda item: item.id):
            parts += [f"## The `{suite}` suite ({len(own)})", *map(section, own)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(read_known(built_in_list())))
