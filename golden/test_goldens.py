"""`pytest golden` runs each golden on the target that `--vllm` names, or else the default one."""

from __future__ import annotations

import pytest

from vllm_harness.pytest_plugin.items import assert_golden_holds
from vllm_harness.runner.session import Session
from vllm_harness.suites.golden.format import Golden, read_goldens


@pytest.mark.parametrize("golden", read_goldens(), ids=lambda golden: golden.name)
def test_golden(vllm_session: Session, golden: Golden) -> None:
    assert_golden_holds(vllm_session, golden)
