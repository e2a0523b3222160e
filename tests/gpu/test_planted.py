"""Faults on the paths that a GPU runs, which only a forward pass can show."""

import shlex

import pytest

from vllm_harness.cli.try_command import serve_case

TRITON = "--attention-backend TRITON_ATTN"
EDITS = {
    "vllm/v1/attention/backends/flash_attn.py": ("= attn_metadata.seq_lens\n", "= attn_metadata.seq_lenz\n"),
    "vllm/model_executor/models/qwen3_moe.py": ("self.kv_size, self.kv_size]", "self.kv_size, self.kv_sise]"),
    "vllm/kernels/vllm_c.py": (
        "rms_norm(output, x, weight, epsilon)",
        "rms_norm(output, weight, x, epsilon)",
    ),
    "vllm/v1/worker/gpu/input_batch.py": (
        "tl.store(pos_ptr + start + block, pos, mask=mask)",
        "tl.store(pos_ptr + start + block + (query_len == 14) * 100000, pos, mask=mask)",
    ),
    "vllm/v1/core/sched/scheduler.py": (
        "        token_budget = self.max_num_scheduled_tokens\n",
        "        token_budget = self.max_num_scheduled_tokens * (self.max_model_len != 333)\n",
    ),
}


@pytest.mark.parametrize(
    ("command", "place"),
    [
        ("dense", "FlashAttentionImpl.forward"),
        (f"moe {TRITON}", "Qwen3MoeAttention.forward"),
        (f"dense {TRITON} --enforce-eager", "vllm_c.py:rms_norm"),
        (f"dense {TRITON} --max-model-len 333", "Scheduler.schedule"),
    ],
)
def test_a_fault_in_a_forward_pass_is_an_outage_that_names_its_function(planted, command, place):
    case = serve_case(shlex.split(command), upto="serve")
    assert planted.judge("config", case.replace(upto="build")) == []
    (violation,) = planted.judge("config", case)
    assert (violation.kind, violation.where.endswith(place)) == ("fail-open", True), violation


def test_a_launch_that_writes_outside_its_tensor_is_seen_with_no_adapter(planted):
    (violation,) = planted.judge("config", serve_case(["dense", *TRITON.split()], upto="serve"))
    assert (violation.kind, violation.where.rpartition(":")[2]) == (
        "out-of-bounds",
        "_prepare_pos_seq_lens_kernel",
    )
    assert "`pos_ptr`" in violation.message
