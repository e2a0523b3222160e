"""A sampler case as a script that needs only vLLM and a GPU. It is made of the code that a worker runs."""

from __future__ import annotations

import ast
import dataclasses
import inspect
from importlib import resources

from vllm_harness.strategies.speculative.sampler_cases import (
    DistributionCase,
    SamplerCase,
    VerifyCase,
    next_token_odds,
)

_HEADER = """\
from __future__ import annotations

from types import SimpleNamespace

StandIn, Unsupported = SimpleNamespace, RuntimeError"""

_VERIFY = """\
for row, result in zip(case.rows, verify_batch(case)["rows"]):
    print(result)
    emitted, drafts = result["emitted"], result["drafts"]
    assert 1 <= len(emitted) <= len(row.drafts) + 1, "a round emits its accepted drafts and one more token"
    assert emitted[:-1] == drafts[: len(emitted) - 1], "all but the last token are drafts"
    assert all(result["possible"]), "a token that the target cannot give was emitted"
    if not row.temperature:
        right = [draft == best for draft, best in zip(drafts, result["best"])]
        assert emitted == result["best"][: [*right, False].index(False) + 1], "greedy output differs"
"""

_DISTRIBUTION = """\
result = sample_sequences(case)
print(result)
assert not result["strays"], "a token that the target cannot give was emitted"
for previous, counts in enumerate(result["transitions"]):
    for token, (count, odds) in enumerate(zip(counts, next_token_odds(case.target, previous))):
        expected = sum(counts) * odds
        allowed = 4.5 * (expected * (1 - odds)) ** 0.5 + 1
        assert abs(count - expected) <= allowed, f"{previous} to {token}: {count} times, not {expected:.0f}"
"""


def sampler_script(case: VerifyCase | DistributionCase) -> str:
    modules = [_standalone(name) for name in ("sampler_kernels.py", "sampler.py")]
    setting = f"case = {_literal(case)}"
    check = _VERIFY if isinstance(case, VerifyCase) else _DISTRIBUTION
    return "\n\n\n".join([_HEADER, *modules, inspect.getsource(next_token_odds).strip(), setting, check])


def _standalone(file: str) -> str:
    """A module of ours without its docstring and its imports of ours."""
    source = (resources.files("vllm_harness.inside.speculative") / file).read_text()
    lines = source.splitlines()
    for node in reversed(ast.parse(source).body):
        module = (node.module or "") if isinstance(node, ast.ImportFrom) else ""
        if isinstance(node, ast.Expr) or module.startswith(("vllm_harness", "__future__")):
            del lines[node.lineno - 1 : node.end_lineno]
    return "\n".join(lines).strip()


def _literal(value: SamplerCase | object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if not dataclasses.is_dataclass(value):
        return repr(value)
    computed = [name for name, member in vars(type(value)).items() if isinstance(member, property)]
    names = [*(field.name for field in dataclasses.fields(value)), *computed]
    return f"SimpleNamespace({', '.join(f'{name}={_literal(getattr(value, name))}' for name in names)})"
