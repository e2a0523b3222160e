"""What sets off each bug of benchmarks/rediscover, as a predicate on a case. No vLLM runs for these."""

from vllm_harness.strategies import distribution_cases, engine_cases, kernel_cases, run_cases, verify_cases
from vllm_harness.strategies.engine.factors import BACKEND, CACHE_DTYPE, DCP, GRAPH_MODE
from vllm_harness.strategies.gpus import find_gpu
from vllm_harness.strategies.speculative.case import DRAFT_LENGTH, DRAFT_SAMPLING

ENGINES, RUNS = engine_cases(), run_cases(methods=["eagle"])


def fp8_cache_on_an_old_gpu(case):
    triton = case.model == "mla" and case.options.get(BACKEND, "TRITON_MLA") == "TRITON_MLA"
    return triton and case.options.get(CACHE_DTYPE) == "fp8" and find_gpu(case.gpu).sm < 89


def context_parallel_without_spare_ranks(case):
    return case.model != "mla" and case.options.get(DCP, 1) > 1


def piecewise_with_nothing_compiled(case):
    return case.model == "uncompiled" and case.options.get(GRAPH_MODE) == "PIECEWISE"


def cache_of_the_other_dtype(case):
    dtype = case.options.get("dtype", case.target_json.get("torch_dtype"))
    return {dtype, case.options.get(CACHE_DTYPE)} == {"float16", "bfloat16"}


def soft_cap_overflows(case):
    return bool(case.softcap) and case.scores == "huge"


def unused_slots_are_read(case):
    ragged = any(request.length % case.block_size for request in case.requests)
    return case.nan_filler and not case.causal and ragged


def drafts_cross_a_block(case):
    block, drafts = case.options.get("block-size", 16), case.options[DRAFT_LENGTH]
    return any(item.max_tokens > 1 and -item.prompt % block < drafts for item in case.requests)


def prompts_part_after_a_block(case):
    block = case.options.get("block-size", 16)
    sharing = [item for item in case.requests if min(item.shared, item.prompt) >= block]
    return "enable-prefix-caching" in case.options and len(sharing) > 1


def drafts_are_sampled(case):
    hot = any(item.temperature and item.max_tokens > 1 for item in case.requests)
    return hot and DRAFT_SAMPLING in case.options


def block_with_a_placeholder(case):
    return case.mode == "block" and any(row.placeholders and row.temperature for row in case.rows)


def shared_noise(case):
    return case.mode == "standard" and case.probabilistic and case.target != case.draft


TRIGGERS = {
    "47060": (ENGINES, fp8_cache_on_an_old_gpu),
    "49777": (ENGINES, context_parallel_without_spare_ranks),
    "54782": (ENGINES, piecewise_with_nothing_compiled),
    "54338": (ENGINES, cache_of_the_other_dtype),
    "56579": (kernel_cases("unified"), soft_cap_overflows),
    "47305": (kernel_cases("unified"), unused_slots_are_read),
    "47671": (kernel_cases("decode"), lambda case: case.high_pages),
    "no_lookahead": (RUNS, drafts_cross_a_block),
    "shared_draft_kv": (RUNS, prompts_part_after_a_block),
    "wrong_temperature": (RUNS, drafts_are_sampled),
    "50939": (verify_cases(), block_with_a_placeholder),
    "54282": (distribution_cases(), shared_noise),
}
