"""Every name, argument and flag that the latest release's manual shows still works."""

import re
from operator import attrgetter
from pathlib import Path

import pytest

from vllm_harness.cli.shared import parse_suites
from vllm_harness.kernels.api import Batch, attention_kernel
from vllm_harness.kernels.problem import make_sequences
from vllm_harness.strategies import EngineCase, KernelCase, kernel_cases

from .surface import surface

HERE = Path(__file__).parent

GPUS = "T4 A100 A10G L40S H100 B200 RTXPRO6000"
MODELS = """dense qwen3 sliding interleaved moe mla dense-mtp hybrid mamba multimodal pooling classifier fp8
    gptq uncompiled small eagle3 dflash dspark speculators omni omni-draft"""
KERNELS = """unified unified_diffkv decode mla_decode mla_verify prefill prefix_prefill chunked_prefill merge
    cp_correction cache_write TRITON_ATTN TRITON_ATTN_encoder TRITON_MLA flash_attention flashinfer"""
FEATURES = """several_queries empty_request padding grouped odd_group large_group odd_head_size odd_block_size
    split odd_split half_precision bfloat16 fp8_cache e5m2 per_token_scales fp8_per_token fp8_query fp8_output
    non_causal per_request_causal window unit_window chunked_window spans clamped_spans pinned_prefix softcap
    alibi sinks alibi_sqrt extreme_scores negative_scores dominant_key nan_filler token_strides head_strides
    head_major_cache fused_cache packed_cache latent_cache shuffled_pages shared_pages padded_pages
    freed_pages high_pages keys_from_cache infinite_lse base2_lse relation"""
TENSORS = """query key value cache.keys cache.values block_table query_start seq_lens slot_mapping q_scale
    k_scale v_scale alibi_slopes sinks output"""
NOX_SESSIONS = "lint tests check acceptance bench rediscover mutants history gpu"


@pytest.mark.parametrize("path", sorted(HERE.glob("*/surface.txt")), ids=lambda path: path.parent.name)
def test_no_promise_is_lost(path):
    promised = set(path.read_text().splitlines())
    assert promised
    assert sorted(promised - set(surface())) == []


def test_names_of_gpus_models_kernels_features_and_suites_stand():
    assert [EngineCase(gpu=gpu).gpu for gpu in (*GPUS.split(), "sm89")] == [*GPUS.split(), "L40S"]
    assert all(EngineCase(model=model).target_json for model in MODELS.split())
    for kernel in KERNELS.split():
        kernel_cases(kernel).validate()
    features = set(FEATURES.split())
    assert attention_kernel(supports=features)(lambda batch: None).spec.supports == features
    assert len(parse_suites("golden,config,kernels,speculative")) == 4


def test_a_batch_has_its_tensors():
    case = KernelCase("unified", alibi="linear", sinks=True)
    batch = Batch(case, make_sequences(case, "cpu"), "cpu")
    assert all(attrgetter(name)(batch).numel() for name in TENSORS.split())
    assert (batch.case, batch.max_query_len, batch.max_seq_len) == (case, 1, 1)
    assert batch.scale > 0


def test_nox_keeps_its_sessions():
    sessions = re.findall(r"@nox\.session.*\ndef (\w+)", (HERE.parents[1] / "noxfile.py").read_text())
    assert set(NOX_SESSIONS.split()) <= set(sessions)
