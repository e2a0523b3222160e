"""Shows that a golden fails where its bug is, for its stated reason, and holds elsewhere."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from vllm_harness.errors import HarnessError
from vllm_harness.runner.goldens import CheckResult, run_golden_check
from vllm_harness.runner.session import Session
from vllm_harness.suites.golden.format import Check, Golden, Revert
from vllm_harness.suites.golden.oracles import says
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.target import Target

Role = Literal["bad", "good", "revert"]
Result = Literal["as stated", "not as stated", "error"]
OpenSession = Callable[[Target], Session]


@dataclass(frozen=True)
class ProofStep:
    golden: str
    role: Role
    subject: str  # a release, or a revert's title
    result: Result
    detail: str = ""


def release_steps(
    goldens: Sequence[Golden], resolve: Callable[[str], Target], open_session: OpenSession
) -> Iterator[ProofStep]:
    """Release by release, so that goldens share workers."""
    duties: dict[str, list[tuple[Golden, Role]]] = collections.defaultdict(list)
    for golden in goldens:
        for release in golden.proof.bad:
            duties[release].append((golden, "bad"))
        if golden.proof.good:
            duties[golden.proof.good].append((golden, "good"))
    for release, waiting in sorted(duties.items()):
        try:
            with open_session(resolve(release)) as session:
                while waiting:
                    golden, role = waiting[0]
                    judged = (
                        _holds(session, golden)
                        if role == "good"
                        else _fails(session, golden, golden.proof.reason)[1:]
                    )
                    yield ProofStep(golden.name, role, release, *judged)
                    del waiting[0]
        except HarnessError as error:
            yield from (
                ProofStep(golden.name, role, release, "error", str(error)) for golden, role in waiting
            )


def revert_steps(
    goldens: Sequence[Golden], unedited: Session, open_session: OpenSession
) -> Iterator[ProofStep]:
    """The check that a revert breaks must hold without it, or its failing would show nothing."""
    reverts = [(golden, revert) for golden in goldens for revert in golden.proof.revert]
    for golden, revert in reverts:
        try:
            with open_session(reverted_target(unedited.target, revert)) as session:
                check, result, detail = _fails(session, golden, revert.reason)
            if check and (control := run_golden_check(unedited, check)).status != "holds":
                result, detail = (
                    "not as stated",
                    f"without the revert it does not hold either: {control.line}",
                )
        except HarnessError as error:
            result, detail = "error", str(error)
        yield ProofStep(golden.name, "revert", revert.title, result, detail)


def reverted_target(target: Target, revert: Revert) -> Target:
    texts: dict[str, str] = {}
    for edit in revert.edit:
        parts, path = PurePosixPath(edit.file).parts, target.package.parent / edit.file
        if parts[:1] != ("vllm",) or ".." in parts or not path.is_file():
            raise HarnessError(f"the revert no longer applies: {target.describe()} has no file {edit.file}")
        text = texts[edit.file] if edit.file in texts else path.read_text()
        if (count := text.count(edit.find)) != 1:
            raise HarnessError(
                f"the revert no longer applies: {edit.file} has {edit.find!r} {count} times, not once"
            )
        texts[edit.file] = text.replace(edit.find, edit.replace)
    return edited_target(target, texts)


def _holds(session: Session, golden: Golden) -> tuple[Result, str]:
    results = [run_golden_check(session, check) for check in golden.check]
    if failures := _lines(results, "fails"):
        return "not as stated", f"it fails: {failures}"
    if gaps := _lines(results, "unsupported"):
        return "error", gaps
    held = sum(result.status == "holds" for result in results)
    if not held:
        return "not as stated", "none of its checks applies"
    return "as stated", f"{held} of {len(results)} checks hold" + (
        "; the rest do not apply" if held < len(results) else ""
    )


def _fails(session: Session, golden: Golden, reason: str) -> tuple[Check | None, Result, str]:
    """Stops at the first check that fails for the reason, since each further GPU would cost a worker."""
    results = []
    for check in golden.check:
        results.append(result := run_golden_check(session, check))
        if result.status == "fails" and says(result.line, reason):
            return check, "as stated", result.line
    if failures := _lines(results, "fails"):
        return None, "not as stated", f"it fails, but not with {reason!r}: {failures}"
    if gaps := _lines(results, "unsupported"):
        return None, "error", gaps
    return None, "not as stated", "it does not fail"


def _lines(results: Sequence[CheckResult], status: str) -> str:
    return "; ".join(result.line for result in results if result.status == status)
