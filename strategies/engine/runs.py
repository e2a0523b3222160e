"""Cases for the `run` stage: models whose edges lie within short prompts, and options for speed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from operator import itemgetter

from vllm_harness.strategies.engine.case import EngineCase, Exercise
from vllm_harness.strategies.engine.factors import (
    BACKEND,
    CACHE_DTYPE,
    DCP,
    DP,
    EP,
    GRAPH_MODE,
    PP,
    TP,
    Change,
    changed,
    speculation,
)
from vllm_harness.strategies.engine.feature_requests import (
    CONSTANT_REQUESTS,
    DRAFTED_REQUESTS,
    FEATURE_REQUESTS,
    GRAMMAR_REQUESTS,
)
from vllm_harness.strategies.engine.profiles import MTP_TARGETS, Config
from vllm_harness.strategies.engine.quantization import METHODS, quantization_config
from vllm_harness.strategies.engine.requests import USUAL_REQUESTS, Request
from vllm_harness.strategies.gpus import DEFAULT_GPU
from vllm_harness.strategies.plain import Json

WINDOW, BLOCK, BUDGET = 24, 16, 32
# A hybrid's blocks grow until one holds a recurrent state: alone, with drafts, and with an 8-bit cache.
STATE_BLOCKS = (272, 288, 544)
_SHALLOW: Config = {"num_hidden_layers": 2}
MODELS: dict[str, Config] = {
    **dict.fromkeys(("dense", "qwen3", "uncompiled", "fp8", "gptq", "pooling", "classifier"), _SHALLOW),
    "sliding": _SHALLOW | {"sliding_window": WINDOW},
    # The cap is low enough to bite.
    "interleaved": _SHALLOW
    | {
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
        "attn_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 128,
    },
    "mamba": _SHALLOW | {"chunk_size": 32},
    **{name: {} for name in ("mla", "moe", "hybrid", "multimodal")},
}
SHORTENED_KEYS = frozenset(key for changes in MODELS.values() for key in changes) | {"use_sliding_window"}
FEW_SEQUENCES = Change({"max-num-seqs": 8})  # so that few graphs are captured, and each is replayed

EAGER, FIRST_RUNNER = Change({"enforce-eager": True}), Change(env={"VLLM_USE_V2_MODEL_RUNNER": "0"})
SECOND_RUNNER = Change(env={"VLLM_USE_V2_MODEL_RUNNER": "1"})
IN_PROCESS = Change(env={"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}, fields={"via": "python"})
CHUNKED = Change({"max-num-batched-tokens": BUDGET})
SMALL_BLOCKS = Change({"block-size": BLOCK})  # the default is larger than most of our prompts
CRAMPED = Change({"num-gpu-blocks-override": 9, "max-model-len": 96, "block-size": BLOCK})
TRITON_EXPERTS, TRITON_DELTA = Change({"moe-backend": "triton"}), Change({"gdn-prefill-backend": "triton"})
CACHED = Change({"enable-prefix-caching": True})
ALIGNED = Change({"enable-prefix-caching": True, "mamba-cache-mode": "align"})  # where there are other modes
UNCACHED = Change({"enable-prefix-caching": False})  # so that a freed block is poisoned at once
HALF, FP8_CACHE, LORA = (
    Change({"dtype": "float16"}),
    Change({CACHE_DTYPE: "fp8"}),
    Change({"enable-lora": True}),
)
# With its own operators in the graph, vLLM's passes have norms and activations to fuse with quantization.
_FUSED = Change(
    {
        "compilation-config.custom_ops": ["all"],
        "compilation-config.pass_config.fuse_norm_quant": True,
        "compilation-config.pass_config.fuse_act_quant": True,
    }
)
_SPEED = (
    *(
        "enforce-eager",
        "compilation-config",
        "optimization-level",
        "attention-",
        "block-size",
        "mamba-block-size",
    ),
    *("enable-chunked-prefill", "max-num-batched-tokens", "long-prefill-token-threshold", "async-scheduling"),
    *("enable-prefix-caching", "mamba-cache-mode", "disable-hybrid-kv-cache-manager", "disable-cascade-attn"),
    *("num-gpu-blocks-override", "speculative-config", "moe-backend", "gdn-prefill-backend"),
)
_RANKS = (TP, PP, DCP, DP, EP, "enable-eplb", "eplb-config")

_PAST_THE_WINDOW = (Request(prompt=WINDOW + 1, new=4), Request(prompt=3 * WINDOW, new=3, arrives=1))
_CROWD = tuple(Request(prompt=2 * BLOCK - 2 + at, new=6, shared=BLOCK * (at % 2)) for at in range(4))
_REPETITIVE = tuple(Request(prompt=10 + 3 * at, new=20, alphabet=2) for at in range(4))  # drafts come and go
# A state is kept where a chunk ends. The second request comes when the first has left two blocks in the
# prefix cache: a drafter may give up the last.
_STATE_CHUNKS = Change({"max-num-batched-tokens": STATE_BLOCKS[1] + 2 * BLOCK})
_PAST_A_STATE_BLOCK = tuple(
    Request(prompt=2 * STATE_BLOCKS[1] + 9, new=3, shared=2 * STATE_BLOCKS[1] + 4, arrives=at)
    for at in (0, 8)
)


_ADAPTED = tuple(Request(prompt=20 + number, new=2, adapter=number) for number in (3, 4))
_EMBEDDING_LORA = Change({"enable-lora": True, "enable-lora-embedding-modules": True})
_SHORT_NGRAMS = Change({"speculative-config.prompt_lookup_min": 1, "speculative-config.prompt_lookup_max": 3})
_SYNCHRONOUS, _SLEEPING = Change({"async-scheduling": False}), Change({"enable-sleep-mode": True})
REASONING, OFFLOADING = Change({"reasoning-parser": "qwen3"}), Change({"kv-offloading-size": 0.01})

_TIERS = {
    "spec_name": "TieringOffloadingSpec",
    "cpu_bytes_to_use": 1 << 23,
    "secondary_tiers": [{"type": "fs", "root_dir": "kv"}],
}
OFFLOADING_TO_FILES = Change(
    {
        "kv-transfer-config.kv_connector": "OffloadingConnector",
        "kv-transfer-config.kv_role": "kv_both",
        "kv-transfer-config.kv_connector_extra_config": _TIERS,
    }
)
EXPERTS_OVER_REPLICAS = Change({DP: 2, EP: True})
BALANCING = Change(
    {"enable-eplb": True, "eplb-config.use_async": False, "eplb-config.num_redundant_experts": 2},
    fields={"exercises": ("move-experts",)},
)


def quantized(settings: Config) -> Change:
    return Change(model_config={"quantization_config": settings})


def _then(*exercises: Exercise) -> Change:
    return Change(fields={"exercises": exercises})


def without_speed_options(case: EngineCase, *, keep_ranks: bool = False) -> EngineCase:
    """The plainest way to the same answers: eagerly, on one GPU, with vLLM's defaults."""
    dropped = _SPEED if keep_ranks else (*_SPEED, *_RANKS)
    options = {name: value for name, value in case.options.items() if not name.startswith(dropped)}
    env = {name: value for name, value in case.env.items() if name not in FIRST_RUNNER.env}
    return changed(case.replace(options=options, env=env, draft="", draft_config={}, traced=False), EAGER)


# What lets several engines share a real GPU. A case's own options win.
SHARING = {"gpu-memory-utilization": 0.03, "kv-cache-memory-bytes": 1 << 29}


def hardware_obstacle(case: EngineCase) -> str:
    """Why `--device cuda` leaves a case on the software GPU, if it does."""
    words = (*case.options.items(), *((word, 0) for word in (*case.arguments, case.yaml)))
    obstacles = {
        "it stops before the model runs": case.upto in ("config", "build"),
        "it names a GPU or a platform of its own": (case.gpu, case.gpu_memory_mib, case.platform)
        != (DEFAULT_GPU, 0, "cuda"),
        "it has several ranks": any(re.search("parallel.size", name) and size != 1 for name, size in words),
    }
    return next((cause for cause, holds in obstacles.items() if holds), "")


def run_case(base: EngineCase, model: str, *changes: Change) -> EngineCase:
    case = changed(base.replace(model=model, model_config=MODELS[model], upto="run"), FEW_SEQUENCES, *changes)
    # Such a draft reads the outputs of three layers.
    return changed(case, Change(model_config={"num_hidden_layers": 4})) if case.draft == "eagle3" else case


def serving(*requests: Request) -> Change:
    return Change(fields={"requests": requests})


def _each(option: str, *values: Json) -> list[Change]:
    return [Change({option: value}) for value in values]


def _joined(*changes: Change) -> Change:
    return Change.to(changed(EngineCase(), *changes))


def _speculations(model: str) -> list[Change]:
    methods = ("ngram", "mtp") if model in MTP_TARGETS else ("ngram",)
    if model == "mamba":
        return list(map(speculation, methods))
    local_argmax = Change({"speculative-config.use_local_argmax_reduction": True})
    other_words = Change(
        {"speculative-config.use_heterogeneous_vocab": True}, draft_config={"vocab_size": 16384}
    )
    # Its cache is of another kind than the target's, with blocks of its own size.
    window = Change(
        draft_config={
            "use_sliding_window": True,
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention"],
        }
    )
    return [
        *map(speculation, (*methods, "draft_model", "eagle", "dflash")),
        _joined(speculation("dflash"), window),
        *(
            _joined(speculation("draft_model"), *ways)
            for ways in ([local_argmax], [other_words], [local_argmax, other_words])
            if model == "dense"
        ),
    ]


def run_factors(model: str) -> dict[str, list[Change]]:
    """Options that should leave the answers alone, as far as they mean something for the model."""
    graphs = _each(GRAPH_MODE, "PIECEWISE", "FULL", "FULL_DECODE_ONLY")
    factors = {
        "graphs": [*graphs, EAGER, *_each("compilation-config.mode", 0)],
        "runner": [FIRST_RUNNER, SECOND_RUNNER],
        "chunks": [
            CHUNKED,
            *_each("enable-chunked-prefill", False),
            *_each("long-prefill-token-threshold", 8),
        ],
        "scheduling": [*_each("async-scheduling", False), *_each("enable-prefix-caching", False, True)],
        "core": [IN_PROCESS],
        "ranks": [Change({TP: 2}), Change({PP: 2})],
        "exercises": [
            _joined(_SLEEPING, _then("sleep", "reload-weights")),
            _then("reload-weights"),
            _joined(OFFLOADING, SMALL_BLOCKS, _then("reset-prefix-cache")),
        ],
    }
    if model != "mamba":
        factors["backend"] = _each(BACKEND, "TRITON_MLA" if model == "mla" else "TRITON_ATTN")
        factors["cache"] = _each(CACHE_DTYPE, "fp8", "float16", "bfloat16")
        factors["blocks"] = _each("block-size", 32, 128)
    if model not in ("pooling", "classifier"):
        factors["speculation"] = _speculations(model)
    if model in ("moe", "mla", "hybrid"):
        factors["experts"] = [
            TRITON_EXPERTS,
            Change({TP: 2, EP: True}),
            EXPERTS_OVER_REPLICAS,
            Change({DP: 2}),
        ]
    if model in ("hybrid", "mamba"):
        return factors | {"states": [TRITON_DELTA, ALIGNED, _joined(CACHED, _STATE_CHUNKS)]}
    return factors | {
        "memory": [CRAMPED, LORA, _EMBEDDING_LORA, *_each("disable-hybrid-kv-cache-manager", True)]
    }


def run_grid(base: EngineCase) -> Iterator[EngineCase]:
    """What a search tries first: each level, on the plainest model and on those that it bears on most."""
    for levels in run_factors("dense").values():
        yield from (run_case(base, "dense", level) for level in levels)
    for model in ("uncompiled", "sliding"):
        yield from (run_case(base, model, SECOND_RUNNER, level) for level in run_factors(model)["graphs"])
    latent = run_factors("mla")
    yield from (run_case(base, "mla", *latent["backend"], level) for level in latent["cache"])
    for level in run_factors("hybrid")["speculation"]:
        yield run_case(base, "hybrid", level, serving(*_REPETITIVE))
        yield run_case(base, "hybrid", level, CACHED, _STATE_CHUNKS, serving(*_PAST_A_STATE_BLOCK))


def run_corpus(base: EngineCase) -> Iterator[EngineCase]:
    """Each path that computes something of its own, once. float16 shows errors eight times smaller."""
    triton, long = Change({BACKEND: "TRITON_ATTN"}), serving(*_PAST_THE_WINDOW)
    rows: tuple[tuple[str, *tuple[Change, ...]], ...] = (
        ("dense",),
        ("dense", HALF, EAGER, CHUNKED),
        ("dense", HALF, triton, CHUNKED),
        ("dense", HALF, FIRST_RUNNER),  # where the target still has it
        ("dense", HALF, CRAMPED, serving(*_CROWD)),
        ("dense", HALF, LORA),
        ("dense", HALF, Change({TP: 2})),
        ("multimodal",),
        ("dense", HALF, speculation("ngram")),
        ("dense", HALF, speculation("eagle")),
        ("dense", FP8_CACHE),
        ("dense", FP8_CACHE, triton),
        ("qwen3", HALF, Change({GRAPH_MODE: "FULL"})),
        ("qwen3", HALF, Change(fields={"gpu": "A100"})),
        ("qwen3", Change(fields={"gpu": "B200"})),
        ("fp8",),
        ("fp8", _FUSED, Change(fields={"traced": True})),
        ("gptq",),
        ("gptq", Change(fields={"gpu": "A100"})),
        *(("dense", HALF, EAGER, quantized(quantization_config(name, itemgetter(-1)))) for name in METHODS),
        ("dense", HALF, EAGER, quantized(quantization_config("compressed-tensors", itemgetter(0)))),
        ("sliding", HALF, long),
        ("sliding", HALF, long, triton, CHUNKED, UNCACHED),
        ("interleaved", CHUNKED),
        ("interleaved", triton),
        ("moe",),
        ("moe", HALF, TRITON_EXPERTS, Change({TP: 2, EP: True})),
        ("mla", HALF, CHUNKED),
        # In chunks, since the default backend sends a short prefill down its decode path.
        ("mla", HALF, Change({BACKEND: "TRITON_MLA"}), TRITON_EXPERTS, CHUNKED),
        ("mamba", HALF, CHUNKED),
        ("hybrid",),
        ("hybrid", TRITON_DELTA, speculation("ngram"), serving(*USUAL_REQUESTS[:2])),
        ("hybrid", CACHED, _STATE_CHUNKS, serving(*_PAST_A_STATE_BLOCK)),
        ("pooling",),
        ("classifier", HALF),
        ("qwen3", HALF, serving(*FEATURE_REQUESTS, *CONSTANT_REQUESTS)),
        ("dense", HALF, speculation("ngram"), _SHORT_NGRAMS, serving(*DRAFTED_REQUESTS)),
        ("dense", HALF, CRAMPED, _SYNCHRONOUS, CHUNKED, serving(*DRAFTED_REQUESTS)),
        ("qwen3", HALF, REASONING, speculation("eagle"), serving(*GRAMMAR_REQUESTS, *DRAFTED_REQUESTS[:4])),
        (
            "dense",
            HALF,
            LORA,
            _SLEEPING,
            serving(*_ADAPTED),
            _then("sleep", "reload-adapters", "reload-weights"),
        ),
        ("dense", HALF, EAGER, _EMBEDDING_LORA, serving(Request(20, 2, adapter=5), Request(9, 2))),
        ("dense", HALF, SMALL_BLOCKS, OFFLOADING, _then("reset-prefix-cache")),
        ("dense", HALF, EAGER, SMALL_BLOCKS, OFFLOADING_TO_FILES, _then("reset-connector")),
        ("moe", HALF, EXPERTS_OVER_REPLICAS, BALANCING),
    )
    return (run_case(base, *row) for row in rows)
