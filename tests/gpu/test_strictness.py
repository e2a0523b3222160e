"""Misuses of FlashAttention that a real GPU punishes are findings, each by itself."""

import pytest

from vllm_harness.runner.session import Session
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.runs import run_case
from vllm_harness.targets.overlay import edited_target

FILE = "vllm/v1/attention/backends/flash_attn.py"
FAULTS = {
    "mismatch": ("max_seqlen_k = attn_metadata.max_seq_len", "max_seqlen_k = 1"),
    "out-of-bounds": (
        "block_table = attn_metadata.block_table",
        "block_table = attn_metadata.block_table + 2**20",
    ),
    "fail-open": (
        "block_table = attn_metadata.block_table",
        "block_table = attn_metadata.block_table; torch.cuda.current_stream().record_event().synchronize()",
    ),
}


@pytest.mark.parametrize("kind", FAULTS)
def test_a_planted_misuse_is_a_finding(pinned_target, kind):
    text, (old, new) = (pinned_target.package.parent / FILE).read_text(), FAULTS[kind]
    assert old in text
    with Session(edited_target(pinned_target, {FILE: text.replace(old, new)}), jobs=1) as session:
        violations = session.judge("config", run_case(EngineCase(gpu="A100"), "sliding"))
    assert kind in [violation.kind for violation in violations]
