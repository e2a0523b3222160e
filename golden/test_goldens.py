"""`pytest golden` runs each golden on the default target."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from vllm_harness.goldens.golden import Golden, read_goldens
from vllm_harness.goldens.running import run_goldens
from vllm_harness.records.report import Report
from vllm_harness.runner.session import Session
from vllm_harness.targets.resolve import resolve_target


@pytest.fixture(scope="module")
def session() -> Iterator[Session]:
    with Session(resolve_target()) as opened:
        yield opened


@pytest.mark.parametrize("golden", read_goldens(), ids=lambda golden: golden.name)
def test_golden(session: Session, golden: Golden) -> None:
    report = Report("check", session.target.to_json())
    run_goldens(session, [golden], report)
    (result,) = report.goldens
    if result.status == "not applicable":
        pytest.skip("; ".join(result.details))
    assert result.status == "holds", "\n".join(result.details)
